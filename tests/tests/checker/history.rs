//! A report lists the queue's last requests, kicks and interrupts.

use virtq_tests::raw_driver::blk::*;

/// Completes `count` reads, and clears each chain afterwards, as xv6 does.
fn complete_requests(count: u16) -> RawBlkDriver {
    let driver = RawBlkDriver::running(SPLIT);
    for index in 0..count {
        driver.write_chain(index % 4, 7);
        driver.publish_head(index, index % 4);
        driver.kick();
        driver.device.step();
        driver.write_memory(DESCRIPTORS, &[0; 16 * SIZE as usize]);
    }
    driver
}

#[test]
fn a_violation_has_the_events_before_it() {
    let driver = complete_requests(1);
    driver.publish_head(1, SIZE);
    let violation = driver.trigger_violation();
    let expected = "history, oldest first\n  kick\n  \
        served chain 0: 16 bytes readable, 513 of 513 written\n  interrupt\n  kick";
    assert_eq!(violation.history(), Some(expected));
    assert!(driver.device.report().contains(&expected.replace('\n', "\n  | ")));
}

#[test]
fn a_missed_kick_has_the_last_16_events() {
    let driver = complete_requests(10);
    driver.write_chain(0, 1);
    driver.publish_head(10, 0);
    driver.settle();
    let violation = driver.expect_violation();
    let lines = Vec::from_iter(violation.history().unwrap().lines());
    assert_eq!((lines.len(), lines[0]), (17, "history, oldest first: the last 16 of 30 events"));
    assert!(lines[15].starts_with("  served chain 1:") && lines[16] == "  interrupt", "{lines:?}");
}

#[test]
fn a_report_without_a_violation_shows_a_suppressed_interrupt() {
    let driver = RawBlkDriver::running(SPLIT);
    driver.write_memory(AVAILABLE, &[1]);
    driver.publish_read();
    driver.kick();
    driver.settle();
    let report = driver.device.report();
    assert!(report.ends_with("written\n  |   interrupt suppressed by the driver"), "{report}");
}
