//! Each of its drivers under the fuzzing harness.

use std::time::Duration;

use virtio_drivers::device::console::VirtIOConsole;
use virtio_drivers::device::gpu::VirtIOGpu;
use virtio_drivers::device::input::VirtIOInput;
use virtio_drivers::device::net::VirtIONet;
use virtio_drivers::device::rng::VirtIORng;
use virtio_drivers::device::rtc::VirtIORtc;
use virtio_drivers::device::socket::{VirtIOSocket, VsockAddr, VsockConnectionManager};
use virtio_drivers::device::sound::{PcmFeatures, PcmFormat, PcmRate, VirtIOSound};
use virtio_drivers::device::virtio_9p::VirtIO9p;
use virtq::console::PortId;
use virtq::input::{AbsoluteAxis, Event};
use virtq::rtc::ClockType;
use virtq::vsock::Port;
use virtq_emu::devices::ninep::message;
use virtq_emu::fuzz::{Campaign, DeviceBehavior, DriverHarness, FuzzContext, RunReport};
use virtq_emu::guest::virtio_drivers::{
    EmulatedHal, EmulatedTransport, ProbeError, create_harness,
};
use virtq_emu::*;
use virtq_tests::TIMEOUT;

use super::Disk;

fn create_transport(
    context: &FuzzContext<'_, impl Device>,
) -> Result<EmulatedTransport, ProbeError> {
    // SAFETY: the crate's drivers give the device only memory from `EmulatedHal`.
    unsafe { EmulatedTransport::from_context(context) }
}

type Target = fn(DriverHarness, &[u8]) -> RunReport;

const TARGETS: &[(&str, Target)] = &[
    ("block", fuzz_block),
    ("console", fuzz_console),
    ("display", fuzz_display),
    ("entropy", fuzz_entropy),
    ("input", fuzz_input),
    ("network", fuzz_network),
    ("9p", fuzz_9p),
    ("rtc", fuzz_rtc),
    ("sound", fuzz_sound),
    ("vsock", fuzz_vsock),
];

fn fuzz_block(harness: DriverHarness, input: &[u8]) -> RunReport {
    harness.run(input, BlkDevice::in_memory(256 * 512), |context, input| {
        let mut disk = Disk::new(create_transport(context)?)?;
        while let Some(sector) = input.next_u8() {
            context.check(disk.read_blocks(sector.into(), &mut [0; 512]));
        }
        Ok(())
    })
}

fn fuzz_console(harness: DriverHarness, input: &[u8]) -> RunReport {
    harness.run(input, ConsoleDevice::new(), |context, input| {
        let transport = create_transport(context)?;
        let mut console = VirtIOConsole::<EmulatedHal, _>::new(transport)?;
        context.check(console.size());
        while let Some(byte) = input.next_u8() {
            context.with_model(|host| host.port(PortId(0)).send(&[byte]));
            let received = context.check(console.recv(true));
            assert!(context.is_hostile() || received == Some(Some(byte)));
            context.check(console.send(byte));
        }
        Ok(())
    })
}

fn fuzz_display(harness: DriverHarness, input: &[u8]) -> RunReport {
    // Its GET_DISPLAY_INFO response holds one scanout of 16.
    harness.allow_rules(&["gpu.request"]).run(input, GpuDevice::new(8, 8), |context, input| {
        let mut gpu = VirtIOGpu::<EmulatedHal, _>::new(create_transport(context)?)?;
        for _ in 0..=input.choose_index(4) {
            context.check(gpu.setup_framebuffer());
            context.check(gpu.flush());
        }
        Ok(())
    })
}

fn fuzz_entropy(harness: DriverHarness, input: &[u8]) -> RunReport {
    harness.run(input, RngDevice::scripted([7; 1024]), |context, input| {
        let mut rng = VirtIORng::<EmulatedHal, _>::new(create_transport(context)?)?;
        while let Some(byte) = input.next_u8() {
            let bytes = &mut [0; 16][..=usize::from(byte % 16)];
            assert!(context.check(rng.request_entropy(bytes)) <= Some(bytes.len()));
        }
        Ok(())
    })
}

fn fuzz_input(harness: DriverHarness, input: &[u8]) -> RunReport {
    let harness = harness.allow_rules(&["init.no-early-kick"]);
    harness.run(input, InputDevice::tablet(), |context, input| {
        let transport = create_transport(context)?;
        let mut tablet = VirtIOInput::<EmulatedHal, _>::new(transport)?;
        context.check(tablet.name());
        context.check(tablet.abs_info(0));
        while let Some(value) = input.next_u8() {
            let event = Event::Absolute(AbsoluteAxis::ABS_X, value.into());
            context.with_model(|host| host.inject([event]));
            let received = tablet.pop_pending_event().map(|event| event.value);
            assert!(context.is_hostile() || received == Some(value.into()));
        }
        Ok(())
    })
}

fn fuzz_network(harness: DriverHarness, input: &[u8]) -> RunReport {
    // On a legacy device it posts a header and a frame as one descriptor, without ANY_LAYOUT.
    // It reads the six bytes of `mac` as 32 and 16 bits.
    let harness = harness.allow_rules(&["net.framing", "config.width"]);
    harness.run(input, NetDevice::looped(), |context, input| {
        let transport = create_transport(context)?;
        let mut net = VirtIONet::<EmulatedHal, _, 16>::new(transport, 2048)?;
        while let Some(len) = input.next_u8() {
            let mut frame = net.new_tx_buffer(14 + usize::from(len));
            frame.packet_mut().fill(0xff);
            context.check(net.send(frame));
            if let Some(frame) = context.check(net.receive()) {
                assert!(
                    frame.packet() == vec![0xff; 14 + usize::from(len)] || context.is_hostile()
                );
                context.check(net.recycle_rx_buffer(frame));
            }
        }
        Ok(())
    })
}

fn fuzz_9p(harness: DriverHarness, input: &[u8]) -> RunReport {
    // On PCI it rounds the configuration's length down to a multiple of 4, so this one has 8 bytes.
    let model = NinePDevice::new("shared", |request| Some(message(101, 0xffff, &request[7..])));
    harness.run(input, model, |context, input| {
        let mut share = VirtIO9p::<EmulatedHal, _>::new(create_transport(context)?)?;
        while let Some(byte) = input.next_u8() {
            context.check(share.request(&message(100, 0xffff, &[byte]), &mut [0; 32]));
        }
        Ok(())
    })
}

fn fuzz_rtc(harness: DriverHarness, input: &[u8]) -> RunReport {
    harness.run(
        input,
        RtcDevice::new().with_clock(ClockType::UTC, Duration::ZERO),
        |context, input| {
            let mut rtc = VirtIORtc::<EmulatedHal, _>::new(create_transport(context)?)?;
            context.check(rtc.num_clocks());
            while input.next_u8().is_some() {
                context.check(rtc.clock_cap(0));
                context.check(rtc.read(0));
            }
            Ok(())
        },
    )
}

fn fuzz_sound(harness: DriverHarness, input: &[u8]) -> RunReport {
    // It allocates an entry for each of `streams`, so a large value would exhaust the host's memory.
    let harness =
        harness.without(faults::Fault::GarbageConfig).without(faults::Fault::UnstableConfig);
    harness.run(input, SoundDevice::new(), |context, input| {
        let config = context.device.with(|device| device.config(virtq::wire::ByteOrder::Little));
        if config.iter().skip(6).take(2).any(|&byte| byte != 0) {
            return Ok(());
        }
        let mut sound = VirtIOSound::<EmulatedHal, _>::new(create_transport(context)?)?;
        context.check(sound.output_streams());
        sound.pcm_set_params(
            0,
            32,
            8,
            PcmFeatures::empty(),
            1,
            PcmFormat::U8,
            PcmRate::Rate44100,
        )?;
        sound.pcm_prepare(0)?;
        sound.pcm_start(0)?;
        let frames = input.remaining();
        context.check(sound.pcm_xfer(0, frames));
        assert!(context.is_hostile() || context.with_model(|host| host.take_played(0)) == frames);
        context.check(sound.latest_notification());
        sound.pcm_stop(0)?;
        Ok(sound.pcm_release(0)?)
    })
}

fn fuzz_vsock(harness: DriverHarness, input: &[u8]) -> RunReport {
    harness.run(input, VsockDevice::new(), |context, input| {
        let socket = VirtIOSocket::<EmulatedHal, _>::new(create_transport(context)?)?;
        let (mut manager, host) =
            (VsockConnectionManager::new(socket), VsockAddr { cid: 2, port: 80 });
        context.with_model(|host| host.listen(Port(80)));
        manager.connect(host, 1000)?;
        context.check(manager.poll());
        let mut peer = context.with_model(|host| host.accept(Port(80)));
        while let Some(byte) = input.next_u8() {
            context.check(manager.send(host, 1000, &[byte]));
            context.with_model(|_| peer.as_mut().map(|peer| std::io::Write::write(peer, &[byte])));
            context.check(manager.poll());
            context.check(manager.recv(host, 1000, &mut [0; 8]));
        }
        Ok(())
    })
}

/// These drivers wait for ever on a device that never responds, and each such run lasts the timeout.
fn run_campaign(target: Target, seed: u64, run_count: usize) -> Campaign {
    let harness = create_harness().timeout(Duration::from_millis(250));
    Campaign::run(seed, run_count, |input| target(harness.clone(), input))
}

#[test]
fn the_harness_finds_the_endless_loop_on_the_configuration_generation() {
    let mut findings = (0..1000).flat_map(|seed| run_campaign(fuzz_block, seed, 1).findings);
    let finding = findings.find(|finding| finding.message.contains("config_generation changed"));
    // On a loaded host the short timeout ends the loop before the limit on accesses does.
    let input = finding.expect("nothing was found").input;
    let replay = Campaign::run(0, 1, |_| fuzz_block(create_harness().timeout(TIMEOUT), &input));
    let message = &replay.findings[0].message;
    println!("{message}");
    assert!(
        message.starts_with("endless loop: one driver call made more than 200000"),
        "{message}"
    );
    assert!(message.contains("has shown these faults: unstable-config"), "{message}");
}

#[test]
fn every_driver_serves_requests_on_a_conforming_device() {
    let behaviors = [DeviceBehavior::Prompt, DeviceBehavior::Awkward];
    let harness = create_harness().behaviors(&behaviors).timeout(TIMEOUT);
    for (name, target) in TARGETS {
        let campaign = Campaign::run(1, 12, |input| target(harness.clone(), input));
        assert_eq!(campaign.served_run_count, 12, "{name}: {campaign}");
    }
}

/// Probes a hostile PCI function whose registers may be faulty, and drops the transport.
fn fuzz_pci_probe(input: &[u8]) -> RunReport {
    let harness =
        create_harness().interfaces(&[Interface::Pci]).behaviors(&[DeviceBehavior::Hostile]);
    // SAFETY: the device is given no memory.
    let harness =
        unsafe { harness.with_register_faults() }.max_register_accesses(2000).timeout(TIMEOUT);
    harness.run(input, BlkDevice::in_memory(4096), |context, _| {
        Ok(create_transport(context).map(drop)?)
    })
}

#[test]
fn a_faulty_bar_address_is_a_probe_error() {
    // After four bytes for the device, two faults invert bits 2 and 20 of BAR 4. It then seems
    // to be a 32-bit BAR at 1 MiB.
    let error = fuzz_pci_probe(&[3, 0, 0, 0, 25, 3, 0x20, 2, 3, 0x20, 20]).first_error.unwrap();
    assert!(error.starts_with("UnmappedBar { address: 1048576,"), "{error}");
}

#[test]
fn register_faults_find_the_endless_wait_for_a_pci_reset() {
    let campaign = Campaign::run(1, 400, fuzz_pci_probe);
    println!("{campaign}");
    // That is `device_status`.
    let is_status_loop = |message: &str| {
        message.starts_with("endless loop") && message.contains("read BAR address 0x8000000014")
    };
    assert!(campaign.findings.iter().any(|finding| is_status_loop(&finding.message)), "{campaign}");
}

#[test]
#[ignore = "takes minutes, and prints the findings that docs/fuzzing.md lists"]
fn survey_every_driver_with_every_behavior() {
    let filter = std::env::var("VIRTQ_DRIVER").unwrap_or_default();
    for (name, target) in TARGETS.iter().filter(|(name, _)| name.contains(&filter)) {
        let campaign = run_campaign(*target, 1, 300);
        println!("== {name}: {campaign}");
        assert!(campaign.served_run_count != 0, "{name}");
    }
}
