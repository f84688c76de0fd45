//! What a trace must show.

use anyhow::{Result, ensure};

use super::isa::{Isa, Purpose};
use super::trace::{Event, Place, Step};

/// A moment in a step.
#[derive(Clone, Copy, Debug)]
enum Point {
    Start,
    Load(Place),
    Store(Place),
    End,
}

use Place::{Data, Register, Signal};
use Point::{End, Load, Start, Store};

/// In each step: the barrier that lies between the first point and the second.
const RULES: [(&str, Purpose, Point, Point); 9] = [
    ("enable", Purpose::Doorbell, Store(Data), Store(Register)),
    ("submit", Purpose::Release, Store(Data), Store(Signal)),
    ("start", Purpose::Doorbell, Start, Store(Register)),
    ("decide", Purpose::Full, Start, Load(Signal)),
    ("ring", Purpose::Doorbell, Start, Store(Register)),
    ("arm", Purpose::Full, Store(Signal), Load(Signal)),
    ("handle", Purpose::Register, Store(Register), End),
    ("reap", Purpose::Acquire, Load(Signal), Load(Data)),
    ("close", Purpose::Register, Load(Register), End),
];

/// The steps in which the probe plays the device.
const STAND_INS: [&str; 2] = ["queue", "stand-in"];

/// The steps in which the probe makes a misshapen access on purpose.
const MISTAKES: [&str; 2] = ["torn", "indexed"];

/// The barriers that a trace lacks. A trace that is wrong in any other way is an error.
pub fn missing_barriers(isa: Isa, steps: &[Step]) -> Result<Vec<String>> {
    for Step { name, misshapen, .. } in steps.iter().filter(|it| !STAND_INS.contains(&&*it.name)) {
        if MISTAKES.contains(&&**name) {
            ensure!(!misshapen.is_empty(), "the check missed the mistake in `{name}`");
        } else {
            ensure!(misshapen.is_empty(), "`{name}` tears an index or traps badly: {misshapen:?}");
        }
    }

    let mut missing = Vec::new();
    for (name, purpose, from, to) in RULES {
        let runs: Vec<_> = steps.iter().filter(|step| step.name == name).collect();
        ensure!(runs.len() == 4, "`{name}` must run on both formats, in both grades");
        for step in runs {
            let format = if step.is_packed { "packed" } else { "split" };
            let grade = if step.is_hardware { ", ORDER_PLATFORM" } else { "" };
            let Some(gap) = between(&step.events, from, to) else {
                anyhow::bail!("`{name}` ({format}{grade}) has no {to:?} after {from:?}");
            };
            let wanted = isa.barriers(purpose, step.is_hardware);
            let serves =
                |event: &Event| matches!(event, Event::Barrier(it) if wanted.contains(&&**it));
            if let Some(usual) = wanted.first()
                && !gap.iter().any(serves)
            {
                missing.push(format!("`{name}` ({format}{grade}) lacks `{usual}`"));
            }
        }
    }
    Ok(missing)
}

/// The events up to the first `to` that follows a `from`, since the last `from` before it.
fn between(events: &[Event], from: Point, to: Point) -> Option<&[Event]> {
    let mut start = matches!(from, Start).then_some(0);
    for (index, event) in events.iter().enumerate() {
        if let Some(start) = start.filter(|_| to.is(event)) {
            return Some(&events[start..index]);
        } else if from.is(event) {
            start = Some(index);
        }
    }
    start.filter(|_| matches!(to, End)).map(|start| &events[start..])
}

impl Point {
    fn is(self, event: &Event) -> bool {
        match (self, event) {
            (Load(wanted), &Event::Access { place, is_store: false })
            | (Store(wanted), &Event::Access { place, is_store: true }) => place == wanted,
            _ => false,
        }
    }
}
