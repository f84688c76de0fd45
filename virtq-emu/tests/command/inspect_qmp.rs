//! `inspect --qmp`, on a mock of QEMU's monitor. `cargo xtask interop` has the real one.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

use crate::inspect::{BASE, build_packed_ring, build_valid_ring};
use crate::{Scratch, assert_refused};

/// A guest with one disk, whose one request has not been taken.
#[derive(Default)]
pub struct Guest {
    is_running: bool,
    has_vhost: bool,
    /// The ring is packed, and the request was taken by a back end, which QEMU does not count.
    is_packed: bool,
    /// The packed request is marked used.
    is_complete: bool,
    /// It refuses to read memory while the guest is paused.
    has_read_error: bool,
    /// A signal for the command, as it pauses the guest.
    signal: Option<&'static str>,
    /// It answers `stop` only after the command has given up and exited.
    is_slow: bool,
    /// Fields that replace those of the device's and the queue's status, and its QOM properties.
    overrides: Value,
    /// Replaces the guest's memory.
    pub memory: Option<Vec<u8>>,
    /// The replies to other commands, by their name or human monitor line.
    pub replies: Value,
    commands: Vec<String>,
}

impl Guest {
    fn build_reply(&mut self, command: &str, arguments: &Value) -> Option<Value> {
        let line = arguments["command-line"].as_str().unwrap_or("");
        let ring = if self.is_packed { "VIRTIO_F_RING_PACKED: packed" } else { "" };
        let features = json!({ "transports": ["VIRTIO_F_VERSION_1: v1", ring] });
        let head_flags = if self.is_complete { 0x8082 } else { 0x81 };
        let (memory, next) = if self.is_packed {
            (build_packed_ring([head_flags, 0x82], 0x1900), 2)
        } else {
            (build_valid_ring(), 0)
        };
        let memory = self.memory.as_ref().unwrap_or(&memory);
        let mut reply = match command {
            _ if let Some(reply) = self.replies.get(command).or(self.replies.get(line)) => {
                reply.clone()
            }
            "stop" | "cont" => {
                self.is_running = command == "cont";
                json!({})
            }
            "query-status" => json!({ "running": self.is_running }),
            "x-query-virtio" => json!([{ "path": "/disk\u{1b}[2J" }]),
            "qom-get" if let Some(value) = self.overrides.get(arguments["property"].as_str()?) => {
                value.clone()
            }
            "qom-get" => json!(if self.has_vhost { "vhost-user-blk" } else { "virtio-blk-device" }),
            "x-query-virtio-status" => json!({
                "name": "virtio-blk\n\u{7}", "device-id": 2, "device-endian": "little", "num-vqs": 1,
                "guest-features": features, "backend-features": { "transports": [] },
                "status": { "statuses": ["VIRTIO_CONFIG_S_DRIVER_OK: ready"] },
                "vhost-started": self.has_vhost, "broken": false, "disabled": false,
            }),
            "x-query-virtio-queue-status" => json!({
                "vring-num": 8, "vring-desc": BASE, "vring-avail": BASE + 0x80,
                "vring-used": BASE + 0x1000, "last-avail-idx": next, "shadow-avail-idx": next,
                "used-idx": 0, "inuse": 0,
            }),
            "x-query-virtio-vhost-queue-status" => json!({
                "num": 8, "desc-phys": BASE, "avail-phys": BASE + 0x80, "used-phys": BASE + 0x1000,
            }),
            _ if line.starts_with("info") => json!(
                "FlatView #0\r\n AS \"memory\"\r\n  0000000080000000-0000000080001fff (prio 0, ram): ram\r\n"
            ),
            _ if line.starts_with("xp") => {
                let (len, address) = line.strip_prefix("xp /")?.split_once("xb 0x")?;
                let offset = (u64::from_str_radix(address, 16).ok()? - BASE) as usize;
                let bytes = &memory[offset..][..len.parse().ok()?];
                let row: String = bytes.iter().map(|byte| format!(" {byte:#04x}")).collect();
                (self.is_running || !self.has_read_error).then(|| json!(format!("0:{row}\r\n")))?
            }
            _ => json!({}),
        };
        if let (Some(fields), Some(overrides)) = (reply.as_object_mut(), self.overrides.as_object())
        {
            fields.extend(overrides.clone());
        }
        Some(reply)
    }

    /// Runs the command against this guest.
    fn inspect(&mut self) -> Output {
        let scratch = Scratch::new();
        let listener = UnixListener::bind(scratch.path("qmp")).unwrap();
        let mut command = scratch.command("inspect --qmp unix:qmp,server=on");
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let stream = listener.accept().unwrap().0;
        // As QEMU sometimes does, send an event before the greeting.
        writeln!(&stream, "{}\n{}", json!({ "event": "RESUME" }), json!({ "QMP": {} })).unwrap();
        for line in BufReader::new(&stream).lines().map_while(Result::ok) {
            let request: Value = serde_json::from_str(&line).unwrap();
            let (name, id) = (request["execute"].as_str().unwrap(), &request["id"]);
            self.commands.push(name.into());
            if let Some(signal) = self.signal.filter(|_| name == "stop") {
                let kill = format!("kill -{signal} {}", child.id());
                assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
            }
            if self.is_slow && name == "stop" {
                child.wait().unwrap();
            }
            let reply = match self.build_reply(name, &request["arguments"]) {
                Some(value) => json!({ "id": id, "return": value }),
                None => {
                    json!({ "id": id, "error": { "class": "GenericError", "desc": "no\u{1b}" } })
                }
            };
            let lines = format!("{}\n{reply}\n", json!({ "event": "NOISE" }));
            // QEMU discards the queued commands of a client that has left.
            if (&stream).write_all(lines.as_bytes()).is_err() {
                break;
            }
        }
        child.wait_with_output().unwrap()
    }

    fn has_received(&self, command: &str) -> bool {
        self.commands.iter().any(|name| name == command)
    }
}

#[test]
fn a_kick_is_missed_only_if_the_guest_runs() {
    let mut guest = Guest { is_running: true, ..Guest::default() };
    let output = guest.inspect();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains("[queue.kick,"));
    assert!(guest.has_received("stop") && guest.is_running);

    let mut guest = Guest::default();
    let output = guest.inspect();
    assert_eq!(output.status.code(), Some(0));
    assert!(!guest.has_received("stop") && !guest.has_received("cont"));
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.starts_with("virtio-blk\\n\\u{7} at /disk\\u{1b}[2J, status DRIVER_OK\n"),
        "{text}"
    );
}

#[test]
fn a_started_vhost_ring_is_not_asked_for_its_position() {
    let mut guest = Guest { is_running: true, has_vhost: true, ..Guest::default() };
    let output = guest.inspect();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 request outstanding"));
    assert!(output.status.success() && !guest.has_received("x-query-virtio-queue-status"));
}

pub const READY: &str = "ACKNOWLEDGE DRIVER FEATURES_OK DRIVER_OK";

/// Inspects a running guest whose device has `status` and offers VERSION_1. Returns the exit status
/// and all of the output.
fn inspect_device(status: &str, overrides: Value) -> (i32, String) {
    inspect_guest(Guest::default(), status, overrides)
}

/// As [`inspect_device`], with the memory and the replies of `guest`.
pub fn inspect_guest(guest: Guest, status: &str, mut overrides: Value) -> (i32, String) {
    let names =
        status.split_whitespace().map(|name| format!("VIRTIO_CONFIG_S_{name}: description"));
    overrides["status"] = json!({ "statuses": Vec::from_iter(names) });
    overrides["host-features"] = json!({ "transports": ["VIRTIO_F_VERSION_1: v1"] });
    let output = Guest { is_running: true, overrides, ..guest }.inspect();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn a_device_with_no_queue_is_clean_only_if_no_driver_has_started_it() {
    for (status, expected_code, expected_text) in [
        ("", 0, "no driver has started the device"),
        ("ACKNOWLEDGE", 0, "no driver has started the device"),
        (
            "ACKNOWLEDGE DRIVER",
            1,
            "likely driver fault: the handshake has stopped before DRIVER_OK",
        ),
        (
            "ACKNOWLEDGE DRIVER FAILED",
            1,
            "cannot tell which side is at fault: the driver has set FAILED",
        ),
        (READY, 1, "likely driver fault: DRIVER_OK is set, and no queue is enabled"),
    ] {
        let (code, text) = inspect_device(status, json!({ "num-vqs": 0 }));
        assert!(code == expected_code && text.contains(expected_text), "{status}: {code}\n{text}");
    }
}

#[test]
fn version_1_is_required_only_on_an_interface_that_is_known_to_be_modern() {
    // The ring has the legacy layout.
    for (property, value, is_modern) in [
        ("force-legacy", json!(false), true),
        ("force-legacy", json!(true), false),
        ("disable-legacy", json!("on"), true),
        ("disable-legacy", json!("off"), false),
    ] {
        let overrides = json!({ property: value, "guest-features": { "transports": [] } });
        let text = inspect_device(READY, overrides).1;
        assert_eq!(text.contains("[feat.version-1,"), is_modern, "{property}\n{text}");
    }
}

#[test]
fn features_are_printed_by_name_and_checked_for_dependencies() {
    let features = json!({
        "transports": ["VIRTIO_F_VERSION_1: v1", "VIRTIO_F_IOMMU_PLATFORM: iommu"],
        "dev-features": ["VIRTIO_NET_F_CTRL_RX: filters", "VHOST_F_LOG_ALL: log"],
        "unknown-dev-features": 1u64 << 45,
    });
    let text = inspect_device(READY, json!({ "device-id": 1, "guest-features": features })).1;
    assert!(text.contains("features: CTRL_RX | VERSION_1 | ACCESS_PLATFORM | bit 45\n"), "{text}");
    assert!(text.contains("CTRL_RX without CTRL_VQ  [feat.dependency,"), "{text}");
}

#[test]
fn a_back_end_that_has_exited_is_not_a_missed_kick() {
    let (code, text) = inspect_device(READY, json!({ "type": "vhost-user-blk" }));
    assert_eq!(code, 1);
    assert!(text.ends_with("error: device fault: the vhost back end is not running\n"), "{text}");
}

#[test]
fn a_back_end_that_omits_its_used_position_is_not_stalled() {
    // The completion in descriptor 0 covers descriptor 1 too, and `used-idx` is 0.
    let overrides = json!({ "backend-features": { "transports": ["VIRTIO_F_VERSION_1: v1"] } });
    let mut guest = Guest {
        is_running: true,
        is_packed: true,
        is_complete: true,
        overrides,
        ..Guest::default()
    };
    let output = guest.inspect();
    assert_eq!(output.status.code(), Some(0), "{}", String::from_utf8_lossy(&output.stdout));
}

#[test]
fn a_request_that_is_never_completed_is_a_stall() {
    let (code, text) = inspect_device(READY, json!({ "last-avail-idx": 1, "inuse": 1 }));
    assert_eq!(code, 1);
    assert!(text.contains("the device's turn: it has stalled with 1 request"), "{text}");
}

#[test]
fn the_guest_resumes_after_an_error() {
    let mut guest = Guest { is_running: true, has_read_error: true, ..Guest::default() };
    assert_refused(&guest.inspect(), "no\\u{1b} (GenericError)");
    assert!(guest.has_received("stop") && guest.is_running);
}

#[test]
fn the_guest_resumes_after_a_slow_pause() {
    let mut guest = Guest { is_running: true, is_slow: true, ..Guest::default() };
    assert_eq!(guest.inspect().status.code(), Some(2));
    assert!(guest.has_received("stop") && guest.is_running);
}

#[test]
fn a_packed_request_that_a_back_end_holds_is_outstanding() {
    let mut guest = Guest { is_packed: true, ..Guest::default() };
    let text = String::from_utf8(guest.inspect().stdout).unwrap();
    assert!(text.contains("the device's turn: it is working on 1 request"), "{text}");
}

#[test]
fn the_guest_resumes_before_a_signal_ends_the_command() {
    for (signal, number) in [("INT", 2), ("TERM", 15)] {
        let mut guest = Guest { is_running: true, signal: Some(signal), ..Guest::default() };
        assert_eq!(guest.inspect().status.signal(), Some(number));
        assert!(guest.has_received("stop") && guest.is_running);
    }
}

#[test]
fn the_guest_resumes_after_the_command_is_killed() {
    let mut guest = Guest { is_running: true, signal: Some("KILL"), ..Guest::default() };
    assert_eq!(guest.inspect().status.signal(), Some(9));
    assert!(guest.has_received("stop") && guest.is_running);
}

#[test]
fn a_socket_that_is_not_qmp_is_named() {
    Scratch::new().assert_refuses("inspect --qmp nothing", "start QEMU with -qmp");
    for (greeting, reason) in [
        ("QEMU 7.2.0 monitor - type 'help' for more information\r\n(qemu) ", "the human monitor"),
        ("\u{1b}[2JBooting\n", "it said \"\\u{1b}[2JBooting\""),
        ("", "another client is connected"),
    ] {
        let scratch = Scratch::new();
        let listener = UnixListener::bind(scratch.path("qmp")).unwrap();
        let mut command = scratch.command("inspect --qmp qmp");
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(greeting.as_bytes()).unwrap();
        assert_refused(&child.wait_with_output().unwrap(), reason);
    }
}
