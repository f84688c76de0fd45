//! How to probe.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use virtq::wire::RingFormat;

use crate::guest::malformed::{DeviceKind, Template};
use crate::guest::vhost_user::Limits;

/// The settings of a [`Probe`](super::Probe).
#[derive(Clone, Debug)]
pub struct Settings {
    /// The device type, the queue, and whether requests may change the back end's data. The default
    /// is a block device, whose disk no request can reach.
    pub template: Template,
    /// The ring formats. The default is empty, which selects all that the back end offers.
    pub formats: Vec<RingFormat>,
    /// A back end that takes longer than this to reply has hung. The default is 5 seconds.
    pub timeout: Duration,
    /// How long a command may take to start serving. The default is 30 seconds.
    pub start_timeout: Duration,
    /// Also kills descendants that leave both the command's process group and its process tree, as
    /// daemons do. It makes this process a subreaper and kills **all** its children with the back end,
    /// so it suits only a program that starts nothing else. It is off by default.
    pub adopts_orphans: bool,
    /// Setting this, as a signal handler may, ends the wait for a command to start, and shrinking.
    pub interrupt_flag: Arc<AtomicBool>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            template: Template::new(DeviceKind::Block),
            formats: Vec::new(),
            timeout: Limits::default().timeout,
            start_timeout: Duration::from_secs(30),
            adopts_orphans: false,
            interrupt_flag: Arc::default(),
        }
    }
}

impl Settings {
    /// Whether [`interrupt_flag`](Self::interrupt_flag) is set.
    pub fn is_interrupted(&self) -> bool {
        self.interrupt_flag.load(Relaxed)
    }
}
