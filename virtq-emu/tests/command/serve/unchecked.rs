//! `serve --unchecked`, which leaves out the live ring checker.

use std::fs;

use virtq::wire::RingFormat::{Packed, Split};
use virtq_emu::guest::malformed::{DeviceKind, Template, Verdict, catalogue};
use virtq_emu::guest::vhost_user::probe::{Probe, Reaction, Settings};

use super::raw_front_end::{DRIVER, RawFrontEnd};
use super::{ServerProcess, create_scratch};

#[test]
fn only_the_default_reports_a_rule_that_serving_does_not_need() {
    for (options, status) in [("", 1), ("--unchecked", 0)] {
        let scratch = create_scratch();
        let server = ServerProcess::blk(&scratch, options);
        let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
        // Bit 1 of the available ring's flags is undefined.
        front_end.write_memory(DRIVER, &[2, 0]);
        assert_eq!(front_end.write(0, 7), 0);
        assert_eq!(server.terminate("TERM", status).contains("split.flag-values"), status == 1);
    }
}

#[test]
fn malformed_rings_are_still_refused() {
    let devices = [("blk image", DeviceKind::Block), ("net", DeviceKind::Network)];
    let cases = devices.iter().flat_map(|device| [(device, Split), (device, Packed)]);
    std::thread::scope(|scope| {
        for ((device, kind), format) in cases {
            scope.spawn(move || {
                let scratch = create_scratch();
                let image = fs::read(scratch.path("image")).unwrap();
                let server =
                    ServerProcess::start(&scratch, "socket", &format!("{device} --unchecked"));
                let template = Template::new(kind.clone());
                let settings =
                    Settings { template, timeout: super::TIMEOUT, ..Settings::default() };
                let probe = Probe::new(&server.socket, settings).unwrap();
                for fault in catalogue(format) {
                    let outcome = probe.offer(fault, 1).unwrap();
                    let expected = match fault.verdict {
                        Verdict::Serve => Reaction::Accepted,
                        _ => Reaction::Refused,
                    };
                    let case = format!("{device}, {format:?}, {}", fault.name);
                    assert_eq!((outcome.reaction, outcome.survived), (expected, true), "{case}");
                }
                assert!(fs::read(scratch.path("image")).unwrap() == image);
                assert!(server.terminate("TERM", 1).contains("buffer.address"));
            });
        }
    });
}
