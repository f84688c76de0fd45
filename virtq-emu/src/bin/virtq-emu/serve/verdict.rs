//! The exit status that the server's events add up to.

use anyhow::anyhow;
use virtq_emu::transport::vhost_user::Event;

use crate::status::Failure;

#[derive(Default)]
pub struct Verdict {
    /// The violations that no injected fault preceded.
    violation_count: u64,
    /// The stalls that did not end.
    stall_count: u64,
    /// The latest guest has started no queue.
    is_unstarted: bool,
}

impl Verdict {
    pub fn record(&mut self, event: &Event) {
        match event {
            Event::Violation(violation) => {
                self.violation_count += u64::from(!violation.follows_fault());
            }
            Event::Stalled { .. } => self.stall_count += 1,
            Event::StallEnded { .. } => self.stall_count -= 1,
            Event::NotStarted(_) => self.is_unstarted = true,
            Event::Started { .. } | Event::Resumed { .. } => self.is_unstarted = false,
            _ => {}
        }
    }

    pub fn into_result(self) -> Result<(), Failure> {
        let Self { violation_count, stall_count, is_unstarted } = self;
        Err(Failure::fault(if violation_count != 0 {
            anyhow!("a driver broke a rule; reports: {violation_count}")
        } else if stall_count != 0 {
            anyhow!("a queue was left stalled; reports: {stall_count}")
        } else if is_unstarted {
            anyhow!("the guest started no queue, so its driver was not checked")
        } else {
            return Ok(());
        }))
    }
}
