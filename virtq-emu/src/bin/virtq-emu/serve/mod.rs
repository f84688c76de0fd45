//! `virtq-emu serve`: a device for QEMU, or for any other vhost-user front end.

mod log;
mod personality;
mod qemu;
mod trace;
mod verdict;

use std::mem::DropGuard;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, iter, thread};

use anyhow::Context;
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use virtq::wire::net;
use virtq_emu::devices::blk::Access;
use virtq_emu::transport::vhost_user::{Event, Server, Socket};
use virtq_emu::{BlkDevice, Device, Interface, Model, NetDevice, RngDevice};

use self::log::RateLimitedLog;
use self::qemu::Transport;
use self::verdict::Verdict;
use crate::status::{self, Failure};

/// With a header and a status, this fills the 128 entries that QEMU gives a disk's queue.
const SEG_MAX: u32 = 126;

const HOST_ERROR_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Serve a device to QEMU over vhost-user, and report its driver's violations
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    device: DeviceArgs,
}

#[derive(clap::Subcommand)]
enum DeviceArgs {
    /// A disk on a raw image
    #[command(alias = "block", alias = "disk")]
    Blk {
        /// A raw image or a block device
        image: PathBuf,
        /// Never write to the image
        #[arg(long, alias = "readonly")]
        read_only: bool,
        /// Use the image as raw even if it has the signature of qcow2 or another format
        #[arg(long)]
        raw: bool,
        /// The number of queues
        #[arg(long, value_name = "N", default_value_t = 1)]
        #[arg(value_parser = clap::value_parser!(u16).range(1..=64))]
        queues: u16,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// The host's random bytes
    #[command(alias = "rng")]
    Entropy(CommonArgs),
    /// A loopback network device, which receives each frame that it sends
    Net(CommonArgs),
}

#[derive(clap::Args)]
struct CommonArgs {
    /// The socket to create
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// The transport whose QEMU options go to standard output. The other's go to standard error
    #[arg(long, value_enum, default_value_t = Transport::Pci)]
    transport: Transport,
    /// Run faster without the live ring checker. Every index, address and length is still validated
    #[arg(long)]
    unchecked: bool,
    #[command(flatten)]
    personality: personality::Args,
    #[command(flatten)]
    trace: trace::Args,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let model = Model::new(Interface::Mmio);
    match &args.device {
        DeviceArgs::Blk { image, read_only, raw, queues, common } => {
            common.trace.check_distinct(image)?;
            let access = if *read_only { Access::ReadOnly } else { Access::ReadWrite };
            let open = if *raw { BlkDevice::open_raw } else { BlkDevice::open };
            let disk = open(image, access).and_then(BlkDevice::locked);
            let disk = disk.with_context(|| format!("cannot serve {image:?}"));
            let disk = disk.map_err(Failure::input)?;
            let disk = disk.with_queues(*queues).with_segment_limits(SEG_MAX, 0);
            let hooks = DeviceHooks {
                take_host_error: Some(BlkDevice::take_host_error),
                finish: |disk: &mut BlkDevice| disk.flush(),
            };
            common.serve(disk, model, qemu::Device::Blk { queues: *queues }, hooks)
        }
        DeviceArgs::Entropy(common) => {
            let source = RngDevice::from_host().context("cannot open the host's random bytes");
            common.serve(
                source.map_err(Failure::input)?,
                model,
                qemu::Device::Entropy,
                DeviceHooks::NONE,
            )
        }
        DeviceArgs::Net(common) => {
            // QEMU does not pass an MTU on, so a guest is free to choose any.
            let device = NetDevice::looped().with_mtu(u16::MAX);
            common.serve(device, model.without(net::MTU), qemu::Device::Net, DeviceHooks::NONE)
        }
    }
}

/// What a device with an image needs besides serving.
struct DeviceHooks<D> {
    /// Takes the host's error from a failed request.
    take_host_error: Option<fn(&mut D) -> Option<io::Error>>,
    /// Runs before the process exits.
    finish: fn(&mut D) -> io::Result<()>,
}

impl<D> DeviceHooks<D> {
    const NONE: Self = Self { take_host_error: None, finish: |_| Ok(()) };
}

impl CommonArgs {
    /// Serves until SIGINT or SIGTERM.
    fn serve<D: Device>(
        &self,
        device: D,
        model: Model,
        kind: qemu::Device,
        hooks: DeviceHooks<D>,
    ) -> Result<(), Failure> {
        let model = model.personality(self.personality.combine());
        let model = if self.unchecked { model.unwatched() } else { model };
        let mut server = Server::with_model(device, model).map_err(Failure::input)?;
        let (stop_sender, stop_receiver) = mpsc::channel();
        catch_signals(stop_sender.clone()).map_err(Failure::input)?;
        let socket = Socket::bind(&self.socket)
            .with_context(|| format!("cannot listen on {:?}", self.socket))
            .map_err(Failure::input)?;
        let trace_file = self.trace.create_file()?;
        if let Some(file) = &trace_file {
            server = server.with_trace(&file.trace);
        }
        let is_short = socket.path().as_os_str().len() <= Socket::MAX_PATH_LEN;
        let path = if is_short { socket.path() } else { &self.socket };
        let (selected, other) = (self.transport, self.transport.other());
        status::note(format!(
            "Listening on {:?} until Ctrl-C. For {other}, give QEMU:\n{}\nFor {selected}:",
            self.socket,
            kind.format_options(other, path)
        ));
        status::print(kind.format_options(selected, path))?;

        let log = RateLimitedLog::new().map_err(Failure::input)?;
        let mut verdict = Verdict::default();
        let log_event = |event: Event| {
            verdict.record(&event);
            log.write_event(&event);
        };
        let log_host_errors = || {
            // One lock takes them all, so that a guest cannot keep this loop running.
            let Some(take) = hooks.take_host_error else { return };
            for error in server.with(|device| Vec::from_iter(iter::from_fn(|| take(device)))) {
                let report = format!("a request failed on the host: {error}");
                log.write_keyed(report.clone(), report);
            }
        };
        let poll_interval =
            if hooks.take_host_error.is_some() { HOST_ERROR_POLL_INTERVAL } else { Duration::MAX };
        let served = thread::scope(|scope| {
            let serving = scope.spawn(|| {
                let _wake_main_thread = DropGuard::new(stop_sender, |sender| _ = sender.send(()));
                server.serve(&socket, log_event)
            });
            while stop_receiver.recv_timeout(poll_interval) == Err(RecvTimeoutError::Timeout) {
                log_host_errors();
            }
            server.stop();
            serving.join().unwrap_or_else(|panic| resume_unwind(panic))
        });
        log_host_errors();
        let finished = server.with(hooks.finish);
        let traced = trace_file.map_or(Ok(()), |file| file.finish(&log));
        drop((server, socket, stop_receiver));
        let host = finished.context("cannot flush the image");
        let result = host.and(served.context("cannot take a connection")).map_err(Failure::input);
        let result = result.and(traced).and(verdict.into_result());
        log.finish(result.as_ref().err().map_or(0, Failure::status));
        result
    }
}

/// Sends a message for each SIGINT and SIGTERM.
fn catch_signals(sender: Sender<()>) -> io::Result<()> {
    // Caught, SIGXFSZ leaves a write past `ulimit -f` to fail like any other.
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ])?;
    thread::Builder::new().spawn(move || {
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            // The receiver is dropped once the files are written and the socket removed.
            if sender.send(()).is_err() {
                let _ = emulate_default_handler(signal);
            }
        }
    })?;
    Ok(())
}
