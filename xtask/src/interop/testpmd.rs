//! DPDK's `testpmd`, controlled through its command line. Each port forwards frames back to itself.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::daemon::Daemon;

/// The number of frames that [`Testpmd::start_with_frames`] sends: four bursts of 32.
pub const FRAMES_IN_FLIGHT: u64 = 128;

/// A ring format, and whether `IN_ORDER` is negotiated.
#[derive(Clone, Copy)]
pub struct RingMode {
    pub is_packed: bool,
    pub is_in_order: bool,
}

impl RingMode {
    pub const ALL: [Self; 4] = [
        Self { is_packed: false, is_in_order: false },
        Self { is_packed: false, is_in_order: true },
        Self { is_packed: true, is_in_order: false },
        Self { is_packed: true, is_in_order: true },
    ];

    pub fn format_name(self) -> &'static str {
        if self.is_packed { "packed" } else { "split" }
    }
}

impl std::fmt::Display for RingMode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.format_name(), if self.is_in_order { " in-order" } else { "" })
    }
}

/// One of `testpmd`'s ports.
pub enum Port<'a> {
    /// A vhost-user back end that listens on this socket.
    Vhost(&'a Path),
    /// A driver for the back end on this socket.
    VirtioUser(&'a Path, RingMode),
}

/// A port's counters.
#[derive(Debug)]
pub struct PortStats {
    pub received: u64,
    pub received_bytes: u64,
    pub sent: u64,
    pub error_count: u64,
    /// Frames received per second since the previous read of the counters.
    pub receive_rate: u64,
}

pub struct Testpmd(pub Daemon);

impl Testpmd {
    /// Starts it with forwarding stopped. Its threads run on `cpus`, and its files go in `directory`.
    pub fn start(
        directory: &Path,
        cpus: &[usize],
        ports: &[Port<'_>],
        options: &[&str],
    ) -> Result<Self> {
        let cpus: Vec<_> = cpus.iter().map(usize::to_string).collect();
        let mut command = Command::new("stdbuf");
        command.args(["-oL", "dpdk-testpmd"]).env("RUNTIME_DIRECTORY", directory);
        // It needs a control thread and a forwarding thread, but no huge pages or hardware.
        command.arg(format!("--lcores=(0,1)@({})", cpus.join(",")));
        command.args(["--no-huge", "-m", "256", "--no-pci", "--no-shconf", "--no-telemetry"]);
        for (index, port) in ports.iter().enumerate() {
            command.arg("--vdev").arg(match port {
                Port::Vhost(socket) => format!("net_vhost{index},iface={}", socket.display()),
                Port::VirtioUser(socket, mode) => format!(
                    "net_virtio_user{index},path={},packed_vq={},in_order={}",
                    socket.display(),
                    u8::from(mode.is_packed),
                    u8::from(mode.is_in_order),
                ),
            });
        }
        command.args(["--", "-i", "--total-num-mbufs=4096", "--forward-mode=io"]);
        command.args(["--port-topology=loop", "--disable-link-check"]).args(options);
        let mut daemon = Daemon::start_interactive(&mut command)?;
        daemon.wait_until("print its prompt", |log| log.contains("testpmd> "))?;
        Ok(Self(daemon))
    }

    /// Sends `commands`, and returns their output once it includes `last_text`.
    fn execute(&mut self, commands: &str, last_text: &str) -> Result<String> {
        let offset = self.0.log().len();
        self.0.write_line(commands)?;
        self.0.wait_until(&format!("execute {commands:?}"), |log| {
            log[offset..].contains(last_text)
        })?;
        Ok(self.0.log().split_off(offset))
    }

    /// Starts forwarding on `port`.
    pub fn start_forwarding(&mut self, port: usize) -> Result<()> {
        self.execute(&format!("set portlist {port}\nstart"), "packets/burst").map(drop)
    }

    /// Sends [`FRAMES_IN_FLIGHT`] frames of 64 bytes on `port`, and starts forwarding on it.
    pub fn start_with_frames(&mut self, port: usize) -> Result<()> {
        self.execute(&format!("set portlist {port}\nstart tx_first 4"), "packets/burst").map(drop)
    }

    /// Makes the next start receive frames without sending them back.
    pub fn set_receive_only(&mut self) -> Result<()> {
        self.execute("set fwd rxonly", "forwarding mode").map(drop)
    }

    pub fn stop_forwarding(&mut self) -> Result<()> {
        self.execute("stop", "\nDone.").map(drop)
    }

    pub fn read_stats(&mut self, port: usize) -> Result<PortStats> {
        let text = self.execute(&format!("show port stats {port}"), "Tx-pps")?;
        let parse_field = |name: &str| {
            let mut words = text.split_whitespace().skip_while(|&word| word != name);
            let value = words.nth(1).and_then(|word| word.parse::<u64>().ok());
            value.with_context(|| format!("testpmd printed no {name} in {text}"))
        };
        let error_counts =
            ["RX-missed:", "RX-errors:", "RX-nombuf:", "TX-errors:"].map(parse_field);
        Ok(PortStats {
            received: parse_field("RX-packets:")?,
            received_bytes: parse_field("RX-bytes:")?,
            sent: parse_field("TX-packets:")?,
            error_count: error_counts.into_iter().sum::<Result<_>>()?,
            receive_rate: parse_field("Rx-pps:")?,
        })
    }
}

/// The processors that this process may use.
pub fn list_cpus() -> Result<Vec<usize>> {
    let cores = core_affinity::get_core_ids().context("cannot read the processor affinity")?;
    Ok(cores.into_iter().map(|core| core.id).collect())
}
