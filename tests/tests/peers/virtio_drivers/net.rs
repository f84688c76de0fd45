//! The unmodified network driver of `virtio-drivers`, cabled to ours.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use virtio_drivers::device::net::VirtIONetRaw;
use virtq::{Net, Spin, Wait};
use virtq_emu::guest::virtio_drivers::EmulatedHal;
use virtq_emu::{Interface, Machine, Model, NetDevice};

#[test]
fn frames_cross_both_ways() {
    // On a legacy device it posts a header and a frame as one descriptor, without ANY_LAYOUT.
    for (interface, broken) in
        [(Interface::Mmio, None), (Interface::LegacyMmio, Some("net.framing"))]
    {
        let machine = Machine::threaded();
        let [near, far] =
            NetDevice::cabled().map(|host| machine.attach(host, Model::new(interface)));
        let mut ours = Net::new(far.transport(), machine.platform()).unwrap();
        let transport = super::create_transport(&machine, &near).unwrap();
        let mut theirs = VirtIONetRaw::<EmulatedHal, _, 16>::new(transport).unwrap();
        assert_eq!(theirs.mac_address(), [2, 0, 0, 0, 0, 1]);

        let deadline = Instant::now() + Duration::from_secs(120);
        let mut wait = Spin.until(|| Instant::now() > deadline);
        // Enough to go round its rings of 16 twice.
        for len in (14..=1514).step_by(50) {
            let (frame, mut buffer) =
                ((0..len).map(|index| (index ^ len) as u8).collect::<Vec<_>>(), [0; 2048]);
            theirs.send(&frame).unwrap();
            assert_eq!(ours.rx.receive(&mut buffer, &mut wait), Ok(len));
            assert_eq!(buffer[..len], frame);
            ours.tx.send(&frame, &mut wait).unwrap();
            let (header, received) = theirs.receive_wait(&mut buffer).unwrap();
            assert_eq!(buffer[header..][..received], frame);
        }
        let rules = near.violations().into_iter().map(|violation| violation.rule().id);
        let rules: BTreeSet<_> = rules.filter(|id| id.starts_with("net.")).collect();
        assert_eq!(rules, broken.into_iter().collect(), "{}", near.report());
    }
}
