//! Reducing a failing case to one with nothing in it that the failure does not need.

use super::case::{Case, Layout, Request, Step};
use super::mutation::{Edit, Mutation};

impl Case {
    /// Returns the simplest case found for which `still_fails` is `true`, as it is taken to be for
    /// this one.
    ///
    /// The largest reductions are tried first, so a predicate may return `false` once its time is up.
    /// Each candidate can be built, and needs `allow_writes` only if this case's template has it.
    pub fn shrink(&self, mut still_fails: impl FnMut(&Case) -> bool) -> Case {
        let (mut best, mut rejected) = (self.clone(), Vec::new());
        'search: while best.is_permitted() {
            for candidate in list_reductions(&best) {
                if candidate == best || rejected.contains(&candidate) || !candidate.is_permitted() {
                    continue;
                }
                if still_fails(&candidate) {
                    best = candidate;
                    continue 'search;
                }
                rejected.push(candidate);
            }
            break;
        }
        best
    }
}

/// Every case that is one reduction from `case`. No sequence of reductions returns to a case.
fn list_reductions(case: &Case) -> Vec<Case> {
    let mut reductions = Vec::new();
    let mut add = |reduce: &dyn Fn(&mut Case)| {
        let mut candidate = case.clone();
        reduce(&mut candidate);
        reductions.push(candidate);
    };
    let request_count = case.requests().count();

    for kept in (0..request_count).rev() {
        add(&|case| retain_requests(case, |index| index == kept));
    }
    add(&|case| case.steps.retain(|step| matches!(step, Step::Publish(_))));
    add(&|case| (case.start_index, case.event_idx, case.descending_ids) = (0, false, false));
    for index in (0..case.steps.len()).rev() {
        add(&|case| drop(case.steps.remove(index)));
    }
    for removed in (0..request_count).rev() {
        add(&|case| retain_requests(case, |index| index != removed));
    }
    for index in 0..case.area_mutations.len() {
        add(&|case| _ = case.area_mutations.remove(index));
    }
    for (index, request) in case.requests().enumerate() {
        for reduced in list_request_reductions(case, request) {
            add(&|case| {
                case.requests_mut().skip(index).take(1).for_each(|old| *old = reduced.clone())
            });
        }
    }
    add(&|case| case.start_index = 0);
    add(&|case| case.event_idx = false);
    add(&|case| case.descending_ids = false);
    if case.requests().all(|request| request.layout == Layout::Direct) {
        add(&|case| case.indirect_desc = false);
    }
    // A queue shorter than a request's own chain would add a fault.
    let longest = case.requests().map(|request| request.buffers.len()).max().unwrap_or(0);
    let sizes = (0..15).flat_map(|shift| [1 << shift, 3 << shift]).filter(|size: &u16| {
        (longest..case.queue_size.into()).contains(&usize::from(*size))
            && (size.is_power_of_two() || !case.queue_size.is_power_of_two())
    });
    sizes.for_each(|size| add(&|case| case.queue_size = size));
    reductions
}

/// Keeps the requests whose index in the case satisfies `is_kept`, and their rewrites.
fn retain_requests(case: &mut Case, is_kept: impl Fn(usize) -> bool) {
    let (mut batch_start, mut batch_end) = (0, 0);
    case.steps.retain_mut(|step| match step {
        Step::Publish(batch) => {
            batch_start = batch_end;
            batch.retain(|_| {
                batch_end += 1;
                is_kept(batch_end - 1)
            });
            !batch.is_empty()
        }
        Step::Rewrite { request, .. } => {
            let index = batch_start + usize::from(*request);
            *request = (batch_start..index).filter(|&index| is_kept(index)).count() as u16;
            is_kept(index)
        }
        _ => true,
    });
}

fn list_request_reductions(case: &Case, request: &Request) -> Vec<Request> {
    let mut reductions = Vec::new();
    for (index, &mutation) in request.mutations.iter().enumerate() {
        let mut reduced = request.clone();
        reduced.mutations.remove(index);
        reductions.push(reduced);
        if let Mutation::Append { count, len, is_writable } = mutation {
            for count in [1, count / 2].into_iter().filter(|&fewer| (1..count).contains(&fewer)) {
                let mut reduced = request.clone();
                reduced.mutations[index] = Mutation::Append { count, len, is_writable };
                reductions.push(reduced);
            }
        }
    }
    if request.layout != Layout::Direct {
        let layouts = [Layout::Direct, Layout::Indirect];
        reductions.extend(layouts.map(|layout| Request { layout, ..request.clone() }));
    }
    if let Some(buffers) = case.template.find_request(&request.buffers)
        && buffers != request.buffers
    {
        // The conventional framing, with each index at the same distance from the start or the end.
        let difference = buffers.len() as i16 - request.buffers.len() as i16;
        for shift in [0, difference] {
            let mut reduced = Request { buffers: buffers.clone(), ..request.clone() };
            reduced.mutations.iter_mut().for_each(|mutation| shift_indices(mutation, shift));
            reductions.push(reduced);
        }
    }
    reductions
}

fn shift_indices(mutation: &mut Mutation, shift: i16) {
    if let Mutation::Descriptor { index, edit } = mutation {
        *index = index.saturating_add_signed(shift);
        if let Edit::LinkTo(target) = edit {
            *target = target.saturating_add_signed(shift);
        }
    }
}
