//! One QEMU with one device, for one case.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use virtq::device::{Needs, Setup};
use virtq::queue::Request;
use virtq::wire::QueueIndex;
use virtq::{Buffer, Features, Options, Queue, Transport as _};

use super::bus::Bus;
use super::connection::{CASE_TIMEOUT, Connection};
use super::memory::{GuestRam, RAM_SIZE};
use crate::qemu::machine::{Ring, Transport};
use crate::qemu::qmp::Qmp;
use crate::qemu::{get_value_name, system};

/// Each iteration of QEMU's main loop can make a further event ready.
const SETTLE_ITERATIONS: u32 = 10;

/// How the device is attached, and which ring it offers.
#[derive(Clone, Copy)]
pub struct Config {
    pub transport: Transport,
    pub ring: Ring,
    pub in_order: bool,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (transport, ring) = (get_value_name(&self.transport), get_value_name(&self.ring));
        write!(f, "--transport {transport} --ring {ring} --in-order {}", self.in_order)
    }
}

/// QEMU's monitor, which a scheduled action can share.
#[derive(Clone)]
pub struct Monitor(Arc<Mutex<Qmp>>);

impl Monitor {
    pub fn execute(&self, command: &str, arguments: Value) -> Result<Value> {
        self.0.lock().unwrap().execute(command, arguments)
    }

    /// Runs a command of the human monitor, and returns its output.
    pub fn execute_hmp(&self, command: &str) -> Result<String> {
        let output = self.execute("human-monitor-command", json!({ "command-line": command }))?;
        Ok(output.as_str().unwrap_or_default().into())
    }
}

pub struct Machine {
    pub bus: Bus,
    pub monitor: Monitor,
    pub ram: GuestRam,
    config: Config,
    directory: TempDir,
}

impl Machine {
    /// Starts QEMU in `directory`, which holds the back end's files. `model` and `properties` describe
    /// the device, and `backend_arguments` are further arguments, separated by spaces.
    pub fn start(
        config: &Config,
        directory: TempDir,
        model: &str,
        properties: &str,
        backend_arguments: &str,
    ) -> Result<Self> {
        let ram = GuestRam::create(&directory.path().join("ram"))?;
        let mut qemu = system("riscv64");
        let arguments = format!(
            "-M virt,memory-backend=ram -m {RAM_SIZE}B -bios none -accel tcg -nodefaults -nic none \
             -object memory-backend-file,id=ram,mem-path=ram,size={RAM_SIZE},share=on -display none \
             -qmp unix:qmp,server=on,wait=off -global virtio-mmio.force-legacy={}",
            config.transport.is_legacy()
        );
        qemu.args(arguments.split(' '));
        let in_order = if config.in_order { ",in_order=on" } else { "" };
        let properties = format!("{properties},packed={}{in_order}", config.ring == Ring::Packed);
        config.transport.attach(&mut qemu, model, &properties, false);
        qemu.args(backend_arguments.split_whitespace());

        let connection = Connection::start(&mut qemu, directory.path())?;
        let qmp = Qmp::connect(&directory.path().join("qmp"), CASE_TIMEOUT)?;
        let monitor = Monitor(Arc::new(Mutex::new(qmp)));
        Ok(Self { bus: Bus::new(connection), monitor, ram, config: *config, directory })
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Returns the device's transport, having checked that it offers the configured ring.
    pub fn probe(&self) -> Result<impl virtq::Transport> {
        let Config { transport, ring, in_order } = self.config;
        let probed = if transport.is_pci() { self.bus.probe_pci() } else { self.bus.probe_mmio() }?;
        let mut expected = Features::empty();
        expected.set(Features::VERSION_1, !transport.is_legacy());
        expected.set(Features::RING_PACKED, ring == Ring::Packed);
        expected.set(Features::IN_ORDER, in_order);
        let mask = Features::VERSION_1 | Features::RING_PACKED | Features::IN_ORDER;
        let offered = probed.offered_features() & mask;
        ensure!(offered == expected, "the device offers {offered:?}, expected {expected:?}");
        Ok(probed)
    }

    /// Starts the device with no driver, and only the queue at `index`.
    pub fn open_queue<R: Request>(&self, index: u16) -> Result<Queue<R>> {
        let transport = self.probe()?;
        let device_type = transport.device_type();
        let needs = Needs { device_type, features: Features::empty(), queues: index + 1 };
        let mut setup = Setup::new(transport, self.ram.clone(), needs, Options::new())?;
        let queue = Queue::new(&mut setup, QueueIndex(index))?;
        setup.finish()?;
        Ok(queue)
    }

    /// Allocates a buffer in guest RAM that holds `bytes`.
    pub fn create_buffer(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = Buffer::new(&self.ram, bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Asks QEMU how many ring entries of queue `index` it has taken and not yet completed.
    pub fn count_in_flight(&self, index: u16) -> Result<u64> {
        let path = self.monitor.execute("x-query-virtio", json!({}))?[0]["path"].take();
        let arguments = json!({ "path": path, "queue": index });
        let status = self.monitor.execute("x-query-virtio-queue-status", arguments)?;
        status["inuse"].as_u64().with_context(|| format!("no `inuse` in {status}"))
    }

    /// Polls `condition` until it is true, or the case's timeout expires.
    pub fn wait_until(&self, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
        while !condition()? {
            self.bus.idle();
        }
        Ok(())
    }

    /// Runs the scheduled action, and makes QEMU's main loop handle the events that are ready.
    pub fn settle(&self) -> Result<()> {
        self.bus.run_scheduled();
        for _ in 0..SETTLE_ITERATIONS {
            self.bus.idle();
            self.monitor.execute("query-status", json!({}))?;
        }
        Ok(())
    }

    /// Checks that the device wrote no freed memory, and that the driver, which must have been dropped,
    /// freed everything. The back end must no longer be stalled.
    pub fn check_memory(&self) -> Result<()> {
        self.settle()?;
        self.ram.check_poison()?;
        self.ram.check_leaks()
    }
}

impl Drop for Machine {
    /// A driver that leaks its transport would otherwise keep QEMU running.
    fn drop(&mut self) {
        self.bus.close();
    }
}
