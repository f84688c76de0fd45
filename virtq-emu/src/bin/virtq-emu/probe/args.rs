//! The options, and the command line that offers one ring again.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use itertools::Itertools;
use virtq::wire::RingFormat;
use virtq_emu::guest::malformed::{Case, DeviceKind, Template, catalogue};
use virtq_emu::guest::vhost_user::probe::Settings;

use crate::units::{Ring, parse_time, shell_word};

/// Offer malformed rings to your own vhost-user back end, and report what it does
///
/// It offers each legal framing, each fault in the catalogue, and then generated rings. Each line of
/// the report has a verdict and the command that offers that ring again. A crash, a hang, a write out
/// of bounds or a rejected valid ring is a finding, which is shrunk, drawn and saved. The back end may
/// crash, so do not probe one that is in use.
#[derive(clap::Args)]
pub struct Args {
    /// Where the back end listens
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,

    /// The type of device: blk, net, entropy, console, vsock, scsi, fs, sound, rtc or balloon. For
    /// another, describe a request's readable and writable buffers, as in r16=01000000,w512,w1
    #[arg(long, value_name = "TYPE", default_value = "blk", value_parser = parse_device)]
    #[arg(conflicts_with = "replay")]
    device: DeviceKind,

    /// The queue that gets the rings [default: the device's request or transmit queue]
    #[arg(long, value_name = "N", conflicts_with = "replay", allow_negative_numbers = true)]
    queue: Option<u8>,

    /// The ring formats [default: all that the back end offers]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    ring: Vec<Ring>,

    /// Offer only this fault, once
    #[arg(long, value_name = "NAME", value_parser = parse_fault, group = "rings")]
    pub fault: Option<&'static str>,

    /// Offer only the generated ring that --seed gives
    #[arg(long, group = "rings")]
    pub generated: bool,

    /// Offer only this saved case, or each one in this directory
    #[arg(long, value_name = "PATH", group = "rings", conflicts_with_all = ["seed", "ring", "save"])]
    pub replay: Option<PathBuf>,

    /// Generated rings of each format, after the catalogue
    #[arg(long, value_name = "N", default_value = "100", group = "rings")]
    #[arg(allow_negative_numbers = true)]
    pub random: usize,

    /// After the catalogue, offer generated and mutated rings until the run has taken this long
    #[arg(long, value_name = "TIME", value_parser = parse_time, group = "rings")]
    pub time: Option<Duration>,

    /// The seed of the catalogue's rings, and of the choice of generated ones
    #[arg(long, value_name = "N", default_value = "0", allow_negative_numbers = true)]
    pub seed: u64,

    /// Name real sectors and files in requests, and mutate the requests' bytes. It tests more, but
    /// the back end may then change its disk or directory
    #[arg(long)]
    pub allow_writes: bool,

    /// A back end that takes longer than this to reply has hung
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "5s")]
    timeout: Duration,

    /// How long COMMAND may take to listen on the socket
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "30s")]
    #[arg(requires = "command")]
    start_timeout: Duration,

    /// The time limit for shrinking one finding
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "10s")]
    pub shrink_time: Duration,

    /// Where to save each finding's case; it is created when there is one
    #[arg(long, value_name = "DIRECTORY", default_value = "probe-findings")]
    pub save: PathBuf,

    /// Saved cases, as a file or a directory, whose findings are reported but do not fail the run
    #[arg(long, value_name = "PATH")]
    pub known: Option<PathBuf>,

    /// Print one JSON document in place of the report
    #[arg(long)]
    pub json: bool,

    /// Also write the results to FILE as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,

    /// The command that runs the back end in the foreground. It is started again whenever it exits,
    /// crashes or hangs. Without one, the back end must take one connection after another
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

fn parse_device(text: &str) -> Result<DeviceKind, String> {
    let text = text.trim().to_lowercase();
    let name = match text.as_str() {
        "blk" => "block",
        "net" => "network",
        "rng" => "entropy",
        other => other,
    };
    name.parse::<DeviceKind>().map_err(|error| error.to_string())
}

pub fn format_device(device: &DeviceKind) -> String {
    match device {
        DeviceKind::Block => "blk".into(),
        DeviceKind::Network => "net".into(),
        other => other.to_string(),
    }
}

fn parse_fault(text: &str) -> Result<&'static str, String> {
    let names = [RingFormat::Split, RingFormat::Packed].into_iter().flat_map(catalogue);
    let names = names.map(|fault| fault.name).sorted().dedup().collect_vec();
    let typed = text.trim().to_lowercase().replace('_', "-");
    let found = names.iter().find(|name| **name == typed);
    found.copied().ok_or_else(|| format!("the faults are {}", names.join(", ")))
}

fn format_path_option(name: &str, path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    // As a separate word, a path that starts with a hyphen would be taken for an option.
    let separator = if bytes.starts_with(b"-") { "=" } else { " " };
    format!("--{name}{separator}{}", shell_word(bytes))
}

impl Args {
    /// `saved` is the template of the case to replay.
    pub fn to_settings(&self, saved: Option<&Template>) -> Settings {
        let mut template = saved.cloned().unwrap_or_else(|| Template::new(self.device.clone()));
        if let Some(queue) = self.queue {
            template = template.with_queue(queue.into());
        }
        let to_format = |ring: &Ring| match ring {
            Ring::Split => RingFormat::Split,
            Ring::Packed => RingFormat::Packed,
        };
        Settings {
            template: template.with_allow_writes(self.allow_writes),
            formats: self.ring.iter().map(to_format).collect(),
            timeout: self.timeout,
            start_timeout: self.start_timeout,
            adopts_orphans: true,
            ..Settings::default()
        }
    }

    /// The command that offers the ring that `selector` and `seed` give.
    pub fn format_ring_command(&self, format: RingFormat, selector: &str, seed: u64) -> String {
        let device = (self.device != DeviceKind::Block)
            .then(|| format!("--device {}", shell_word(format_device(&self.device).as_bytes())));
        let queue = self.queue.map(|queue| format!("--queue {queue}"));
        let ring = format!("--ring {} {selector} --seed {seed}", Ring::from(format));
        self.format_command(device.into_iter().chain(queue), ring)
    }

    /// The command that offers the case saved at `path`.
    pub fn format_replay_command(&self, path: &Path, case: &Case) -> String {
        let needs_option = case.needs_allow_writes() && !self.allow_writes;
        self.format_command(
            needs_option.then(|| "--allow-writes".into()),
            format_path_option("replay", path),
        )
    }

    fn format_command(&self, options: impl IntoIterator<Item = String>, ring: String) -> String {
        let mut words = vec!["virtq-emu probe".into(), format_path_option("socket", &self.socket)];
        words.extend(options);
        words.extend(self.allow_writes.then(|| "--allow-writes".into()));
        let defaults = Settings::default();
        for (name, time, default) in [
            ("timeout", self.timeout, defaults.timeout),
            ("start-timeout", self.start_timeout, defaults.start_timeout),
        ] {
            let text = humantime::format_duration(time).to_string().replace(' ', "");
            words.extend((time != default).then(|| format!("--{name} {text}")));
        }
        words.push(ring);
        words.extend((!self.command.is_empty()).then(|| "--".into()));
        words.extend(self.command.iter().map(|word| shell_word(word.as_bytes())));
        words.join(" ")
    }
}
