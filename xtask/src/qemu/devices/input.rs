//! A keyboard, mouse or tablet, operated over QMP. The kernel prints what it is and what it did.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Fixture, Guest, Log};

#[derive(Clone, Copy, PartialEq)]
pub enum InputKind {
    Keyboard,
    Mouse,
    Tablet,
}

pub struct InputInjector {
    input_kind: InputKind,
    vnc: PathBuf,
    /// How the kernel should print each event so far.
    sent: Vec<String>,
}

/// An event for QMP, and how the kernel should print it.
type Event = (Value, String);

impl InputInjector {
    pub fn new(directory: &Path, input_kind: InputKind, qemu: &mut Command) -> Self {
        if input_kind == InputKind::Keyboard {
            qemu.args(["-vnc", "unix:vnc"]);
        }
        Self { input_kind, vnc: directory.join("vnc"), sent: Vec::new() }
    }

    /// A group that differs from the one before.
    fn create_next_group(&self) -> [Event; 3] {
        let round = self.sent.len() as i32 / 3;
        let (down, step) = (round % 2 == 0, round % 100);
        let state = if down { "Pressed" } else { "Released" };
        let key = |name: &str, code: &str| {
            let data = json!({"down": down, "key": {"type": "qcode", "data": name}});
            (json!({"type": "key", "data": data}), format!("Key({code}, {state})"))
        };
        let click = json!({"type": "btn", "data": {"down": down, "button": "left"}});
        let click = (click, format!("Key(BTN_LEFT, {state})"));
        let (kind, prefix) = match self.input_kind {
            InputKind::Keyboard => {
                let shift = key("shift", "KEY_LEFTSHIFT");
                return [shift, key("a", "KEY_A"), key("delete", "KEY_DELETE")];
            }
            InputKind::Mouse => ("rel", "Relative(REL"),
            InputKind::Tablet => ("abs", "Absolute(ABS"),
        };
        let motion = |axis: &str, value: i32| {
            let event = json!({"type": kind, "data": {"axis": axis, "value": value}});
            (event, format!("{prefix}_{}, {value})", axis.to_uppercase()))
        };
        let y = if self.input_kind == InputKind::Mouse { -1 - step } else { 32767 - step };
        [motion("x", 0x102 + step), motion("y", y), click]
    }

    /// QEMU shows the keyboard's LEDs only to a VNC client, once that requests their encoding.
    fn read_leds(&self) -> Result<u8> {
        const LED_STATE: [u8; 4] = (-261_i32).to_be_bytes();
        let mut vnc = UnixStream::connect(&self.vnc)?;
        vnc.set_read_timeout(Some(Duration::from_secs(60)))?;
        let mut exchange = |message: &[u8], reply_len: usize| {
            let mut reply = vec![0; reply_len];
            vnc.write_all(message).and_then(|()| vnc.read_exact(&mut reply)).map(|()| reply)
        };
        // The versions, no password, and the screen's description, which ends with a name's length.
        exchange(b"", 12)?;
        exchange(b"RFB 003.003\n", 4)?;
        let name_len = exchange(&[1], 24)?[23];
        exchange(b"", name_len.into())?;
        let update = exchange(&[[2, 0, 0, 1], LED_STATE].concat(), 17)?;
        ensure!(update[12..16] == LED_STATE, "VNC sent {update:?}, and not the LEDs");
        Ok(update[16])
    }
}

impl Fixture for InputInjector {
    fn get_device_arguments(&self) -> (&str, &str) {
        let model = match self.input_kind {
            InputKind::Keyboard => "virtio-keyboard",
            InputKind::Mouse => "virtio-mouse",
            InputKind::Tablet => "virtio-tablet",
        };
        (model, "serial=virtq 1")
    }

    fn handle_line(&mut self, name: &str, value: &str, guest: &mut Guest) -> Result<()> {
        match (name, value) {
            ("waiting", "for events") => {
                let (events, expected): (Vec<_>, Vec<_>) =
                    self.create_next_group().into_iter().unzip();
                self.sent.extend(expected);
                guest.execute("input-send-event", json!({"events": events})).map(drop)
            }
            ("waiting", _) => {
                if self.input_kind == InputKind::Keyboard {
                    let leds = self.read_leds()?;
                    ensure!(leds == 0b101, "the caps, num and scroll LEDs are {leds:03b}, not 101");
                }
                guest.resume()
            }
            _ => Ok(()),
        }
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        let (note, expected_lines): (_, &[_]) = match self.input_kind {
            InputKind::Keyboard => ("keys, LEDs", KEYBOARD),
            InputKind::Mouse => ("mouse moves", MOUSE),
            InputKind::Tablet => ("tablet moves", TABLET),
        };
        for &(name, expected) in
            expected_lines.iter().chain(&[("serial", "virtq 1"), ("properties", "{}")])
        {
            ensure!(log.get_value(name)? == expected, "`{name}` should be {expected}");
        }
        ensure!(!self.sent.is_empty(), "the kernel requested no events");
        ensure!(log.get_values("event").eq(&self.sent), "the events should be {:?}", self.sent);
        Ok(vec![note.into()])
    }
}

const KEYBOARD: &[(&str, &str)] = &[
    ("name", "QEMU Virtio Keyboard"),
    ("ids", "6 627 1"),
    ("letters and buttons", "[true, false]"),
    ("repeats", "true"),
    ("leds", "{LED_NUML, LED_CAPSL, LED_SCROLLL}"),
];

const MOUSE: &[(&str, &str)] = &[
    ("name", "QEMU Virtio Mouse"),
    ("ids", "6 627 2"),
    ("letters and buttons", "[false, true]"),
    ("repeats", "false"),
    ("relative axes", "{REL_X, REL_Y, REL_WHEEL}"),
];

const TABLET: &[(&str, &str)] = &[
    ("name", "QEMU Virtio Tablet"),
    ("ids", "6 627 3"),
    ("ABS_X", "0 to 32767"),
    ("ABS_Y", "0 to 32767"),
];
