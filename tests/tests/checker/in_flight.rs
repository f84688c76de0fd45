//! The live checker compares every descriptor of every chain in flight with its copy.

use virtq::wire::Features;
use virtq_emu::faults::Quirk;
use virtq_emu::guest::Threading;
use virtq_emu::{Interface, Model, Personality, rules};
use virtq_tests::raw_driver::blk::*;

#[test]
fn a_modified_indirect_table_is_reported() {
    // An unaligned table is copied by another path.
    for table in [TABLE, TABLE + 1] {
        for (format, is_held) in [(SPLIT, false), (SPLIT, true), (PACKED, false), (PACKED, true)] {
            let personality = if is_held {
                Personality::from(Quirk::Late).seed(1)
            } else {
                Personality::default()
            };
            let model = Model::new(Interface::Mmio).personality(personality);
            let driver = RawBlkDriver::running_on(
                model,
                Threading::Stepped,
                format | Features::INDIRECT_DESC,
            );
            let (rule, tails) = if format == SPLIT {
                (rules::CLEANUP_EXPOSED, [[NEXT, 1], [WRITE, 0], [INDIRECT, 0]])
            } else {
                (rules::PACKED_DRIVER_OWNS, [[0, 0], [0, WRITE], [0, INDIRECT | AVAIL]])
            };
            driver.write_descriptor(table, 0, HEADER, 16, tails[0]);
            driver.write_descriptor(table, 1, DATA, 513, tails[1]);
            driver.write_descriptor(DESCRIPTORS, 0, table, 32, tails[2]);
            if format == SPLIT {
                driver.publish_head(0, 0);
            }
            driver.kick();
            if is_held {
                driver.device.step();
                assert_eq!(driver.device.counters().requests, 1);
            }
            driver.write_descriptor(table, 1, DATA, 1025, tails[1]);
            driver.settle();

            let violation = driver.expect_violation();
            assert_eq!((violation.rule(), violation.descriptor()), (rule, Some(1)));
            let hint = violation.hint().unwrap();
            assert!(hint.contains("was 513 bytes") && hint.contains("is  1025 bytes"), "{hint}");
        }
    }
}

#[test]
fn the_next_field_of_a_last_descriptor_may_change() {
    let driver = RawBlkDriver::running(SPLIT);
    driver.publish_read();
    driver.kick();
    driver.write_descriptor(DESCRIPTORS, 1, DATA, 513, [WRITE, 5]);
    driver.settle();
    driver.device.assert_no_violations();
    assert_eq!(driver.device.counters().requests, 1);
}

#[test]
fn each_chain_is_compared_as_the_depth_grows() {
    for (served_count, modified) in (0..4).flat_map(|count| (0..4).map(move |index| (count, index)))
    {
        let driver = RawBlkDriver::running(SPLIT);
        for index in 0..served_count {
            driver.write_chain(0, 1);
            driver.publish_head(index, 0);
            driver.kick();
            driver.device.step();
        }
        for index in 0..4 {
            driver.write_chain(2 * index, 2 * index + 1);
            driver.publish_head(served_count + index, 2 * index);
        }
        driver.kick();
        driver.write_descriptor(DESCRIPTORS, 2 * modified + 1, DATA, 1025, [WRITE, 0]);
        driver.settle();
        assert_eq!(driver.expect_violation().descriptor(), Some(2 * modified + 1));
    }
}
