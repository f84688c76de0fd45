//! The verdict that one connection and guest memory support.

use super::outcome::{Outcome, Reaction};
use crate::guest::malformed::Plan;
use crate::guest::vhost_user::error::RemoteError;
use crate::rules;

/// Whether a conforming device serves every request of `plan`.
pub(super) fn is_valid_plan(plan: &Plan) -> bool {
    plan.is_queue_valid && plan.violation.is_none() && plan.valid_count() == plan.expected.len()
}

/// `error` ended the connection, and `memory` is what the back end left.  With `reports_lengths`, a
/// request with a used length of 0 was not served.
pub(super) fn classify_connection(
    plan: &Plan,
    error: Option<&RemoteError>,
    memory: &[u8],
    reports_lengths: bool,
) -> Outcome {
    let completions = plan.read_completions(memory);
    let served_count = completions.iter().filter(|used| used.len != 0 || !reports_lengths).count();
    // The requests that the back end must get past, for the last of them to count as accepted.
    let request_count = plan.rejected_index().map_or(plan.expected.len(), |index| index + 1);
    let rule = plan.violation.as_ref().map(|violation| violation.rule());
    let is_valid = is_valid_plan(plan);
    let with_action = |reaction, action| Outcome::new(reaction, format!("the back end {action}"));
    let mut outcome = match error {
        Some(error @ (RemoteError::Timeout { .. } | RemoteError::InvalidReply(_))) => {
            Outcome::new(Reaction::Hung, error)
        }
        _ if is_valid && served_count >= request_count => {
            with_action(Reaction::Served, "completed every request of a valid ring")
        }
        // The chains before a bad index are valid, so serving them first is no acceptance.
        Some(error) if rule == Some(rules::SPLIT_AVAIL_IDX) => {
            Outcome::new(Reaction::Refused, error)
        }
        _ if plan.is_queue_valid && served_count >= request_count => {
            with_action(Reaction::Accepted, "completed the request")
        }
        // That may have overwritten the completions of a packed ring.
        _ if rule == Some(rules::BUFFER_OVER_RING) && plan.overwrote_ring(memory) => {
            with_action(Reaction::Accepted, "wrote over the ring")
        }
        Some(error) => Outcome::new(Reaction::Refused, error),
        None if !plan.is_queue_valid => {
            with_action(Reaction::Accepted, "reported no error for the queue")
        }
        None if completions.len() >= request_count => {
            with_action(Reaction::Refused, "returned the request empty")
        }
        None => with_action(Reaction::Unanswered, "did not complete the request"),
    };
    if is_valid && outcome.reaction < Reaction::Served {
        outcome.escalate(Reaction::Rejected, format!("on a valid ring, {}", outcome.evidence));
    }
    if let Err(stray_write) = plan.check_writes(memory) {
        outcome.escalate(Reaction::Corrupted, stray_write);
    }
    outcome.served_count = served_count.min(plan.valid_count());
    outcome
}
