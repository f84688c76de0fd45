//! A keyboard, which holds the driver's buffers until a key is pressed.

use anyhow::{Result, ensure};
use serde_json::json;
use virtq::input::{Event, Key, KeyState};
use virtq::{Error, Input, Spin};

use super::Abandon::{self, Cancel, Timeout};
use super::{Case, create_timeout, poll_then_cancel};
use crate::qemu::machine::Transport;
use crate::qtest::machine::{Config, Machine};

pub const CASES: &[Case] = &[
    Case::new("input/timeout-then-drop", |config| abandon_wait(config, Timeout)).only_if(has_input),
    Case::new("input/cancel-then-drop", |config| abandon_wait(config, Cancel)).only_if(has_input),
];

/// QEMU's PCI model of this device is modern only.
fn has_input(config: &Config) -> bool {
    config.transport != Transport::LegacyPci
}

fn press_key(machine: &Machine) -> Result<()> {
    let key = json!({ "down": true, "key": { "type": "qcode", "data": "a" } });
    let events = json!({ "events": [{ "type": "key", "data": key }] });
    machine.monitor.execute("input-send-event", events).map(drop)
}

fn abandon_wait(config: &Config, abandon: Abandon) -> Result<()> {
    let machine =
        Machine::start(config, tempfile::tempdir()?, "virtio-keyboard", "id=keyboard", "")?;
    let mut keyboard = Input::new(machine.probe()?, machine.ram.clone())?;
    let result = match abandon {
        Timeout => keyboard.next_event(create_timeout()),
        Cancel => poll_then_cancel(keyboard.next_event_async()),
    };
    ensure!(result == Err(Error::TimedOut), "a wait on an idle keyboard returned {result:?}");
    press_key(&machine)?;
    let event = keyboard.next_event(Spin)?;
    ensure!(event == Event::Key(Key::KEY_A, KeyState::Pressed), "the event is {event:?}");
    drop(keyboard);
    // QEMU refuses the event if the device is no longer listening.
    if let Err(error) = press_key(&machine) {
        ensure!(format!("{error:#}").contains("Input handler not found"), error);
    }
    machine.check_memory()
}
