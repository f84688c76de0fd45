//! An awkward device changes nothing, and a hostile one gets typed errors.

use std::collections::HashSet;

use virtq::net::{Command, NetOptions};
use virtq::{Error, Features, Net};
use virtq_emu::faults::Fault;
use virtq_emu::{Attached, Machine, NetDevice, Personality};

use super::fixture::*;

#[test]
fn an_awkward_device_finds_no_violation() {
    for (model, seed) in models().zip(0..) {
        for mtu in [1500, 9000] {
            let model = model.clone().personality(Personality::awkward(seed));
            let options = NetOptions::new().pairs(2);
            let mut fixture =
                NetFixture::new(NetDevice::new().with_mtu(mtu).with_pairs(3), model, options);
            connect_interrupt(&fixture);
            let pairs: Vec<_> = fixture.net.control.open_pairs(poll_limit()).unwrap().collect();
            fixture.net.control.send(Command::Filter(&[]), poll_limit()).unwrap();
            fixture.exercise(usize::from(mtu) + 14);
            drop((pairs, fixture.net));
            fixture.device.assert_no_violations();
        }
    }
}

/// Whether a fault can have changed a frame and left a valid ring: garbage in a buffer that has no header,
/// or a forged id that completes an in-order batch.
fn has_undetectable_fault(net: &Net, device: &Attached<NetDevice>) -> bool {
    let (faults, features) = (device.lies(), net.device().features());
    faults.contains(&Fault::GarbageReply)
        || faults.contains(&Fault::IdNotInFlight) && features.contains(Features::IN_ORDER)
}

fn exchange_frames(net: &mut Net, device: &Attached<NetDevice>) -> Result<(), Error> {
    let mut buffer = vec![0; 65553];
    let _pairs: Vec<_> = net.control.open_pairs(poll_limit())?.collect();
    let frames = make_frames(20, 9014);
    let mut unreceived = &frames[..];
    for frame in &frames {
        device.with(|host| host.inject(frame)).unwrap();
        net.tx.send(frame, poll_limit())?;
        match net.rx.receive(&mut buffer, poll_limit()) {
            Ok(len) => {
                // Frames may have been discarded, and no driver can detect a length that is 1 too long.
                let is_match =
                    |sent: &Vec<u8>| buffer[..len].starts_with(sent) && len <= sent.len() + 1;
                match unreceived.iter().position(is_match) {
                    Some(index) => unreceived = &unreceived[index + 1..],
                    None => assert!(
                        has_undetectable_fault(net, device),
                        "a frame of {len} bytes was never sent"
                    ),
                }
            }
            Err(Error::BadFrame(_)) => {}
            Err(error) => return Err(error),
        }
        net.control.send(Command::Promiscuous(true), poll_limit())?;
    }
    net.tx.flush(poll_limit())?;
    // An injected id may name a posted receive buffer, which only the device status reveals.
    (0..100).for_each(|_| net.device().idle());
    net.device().check()
}

#[test]
fn a_hostile_device_gets_typed_errors() {
    let mut injected = HashSet::new();
    for (model, round) in models().zip(0..) {
        for seed in round * 8..round * 8 + 8 {
            // Each endless reset takes a million polls, and the other drivers' tests have them.
            let hostile = Personality::hostile(seed).without(Fault::EndlessReset);
            let (machine, host) = (Machine::new(), NetDevice::new().with_mtu(9000).with_pairs(2));
            let device = machine.attach(host, model.clone().personality(hostile));
            let options = NetOptions::new().pairs(2).receive_offload();
            let outcome = Net::with_options(device.transport(), machine.platform(), options)
                .and_then(|mut net| exchange_frames(&mut net, &device));
            let faults = device.lies();
            let recoverable =
                [Fault::LengthTooLong, Fault::LengthZero, Fault::Scribble, Fault::GarbageReply];
            if faults.iter().all(|fault| recoverable.contains(fault)) {
                assert!(
                    matches!(outcome, Ok(()) | Err(Error::BadReply)),
                    "{faults:?}: {outcome:?}"
                );
            } else {
                assert!(outcome.is_err(), "seed {seed}: {faults:?} went unnoticed");
            }
            injected.extend(faults);
        }
    }
    assert_eq!(injected.len(), Fault::ALL.len() - 1, "{injected:?}");
}
