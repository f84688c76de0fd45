//! A console with three ports, the last of which is plugged in and out while the kernel runs. Each
//! is a socket in the boot's directory, with a thread behind it.

use std::io::{BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};

use super::{Fixture, Guest, Log};
use crate::qemu::qmp::{Qmp, Refusal};

/// The kernel's command bytes, and the length of a transfer. Its side explains them.
const SEND: u8 = 0xff;
const PLUG: u8 = 0xfe;
const TRANSFER_LEN: usize = 10_000;

const SOCKETS: [&str; 3] = ["console", "agent", "late"];

/// Each port's number, name, and whether it is a console and is open, as the kernel should see them.
const PORTS: [&str; 3] =
    ["0 None true true", "2 Some(\"agent\") false true", "3 Some(\"late\") false true"];

const EMERGENCY: &[u8] = b"before set-up\nafter set-up\n";

pub struct Ports(JoinHandle<Result<Observed>>);

struct Observed {
    emergency: Vec<u8>,
    /// The number of transfers that were echoed correctly on each port.
    echo_count: [usize; 3],
}

impl Ports {
    pub fn new(directory: &Path, qemu: &mut Command) -> Result<Self> {
        let mut listeners = Vec::new();
        for name in SOCKETS {
            listeners.push(UnixListener::bind(directory.join(name))?);
            qemu.args(["-chardev", &format!("socket,id={name},path={name}")]);
        }
        // The kernel starts once the first two ports are plugged in.
        qemu.arg("-S");
        let directory = directory.to_owned();
        Ok(Self(thread::spawn(move || run_host(&directory, &listeners))))
    }
}

impl Fixture for Ports {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("virtio-serial", "emergency-write=on")
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        let Observed { emergency, echo_count } = join(self.0.join())?;
        // Legacy PCI writes the field a byte at a time. QEMU takes it as little-endian, so what is
        // the low byte to a big-endian guest prints as a NUL.
        let padded = log.get_value("big-endian")? == "true"
            && log.get_value("found")?.contains(" on pci ")
            && log.get_value("features")?.len() <= "0xffffffff".len();
        let expected =
            EMERGENCY.iter().flat_map(|&byte| [byte].into_iter().chain(padded.then_some(0)));
        ensure!(
            expected.eq(emergency.clone()),
            "emergency writes printed {}",
            emergency.escape_ascii()
        );
        ensure!(echo_count == [4, 4, 1], "the ports echoed {echo_count:?} transfers");
        ensure!(log.get_values("port").eq(PORTS), "the ports should be {PORTS:?}");
        Ok(["emergency write", "3 ports", "hot plug"].map(String::from).into())
    }
}

fn run_host(directory: &Path, listeners: &[UnixListener]) -> Result<Observed> {
    let accept = |index: usize| listeners[index].accept().map(|(stream, _)| stream);
    let (mut console, agent, late) = (BufReader::new(accept(0)?), accept(1)?, accept(2)?);
    let monitor = &Monitor(Mutex::new(Guest::connect(directory)?));
    monitor.run("device_add", json!({"driver": "virtconsole", "chardev": "console"}))?;
    monitor.plug("agent", 2)?;
    monitor.run("cont", json!({}))?;

    thread::scope(|scope| {
        let agent = scope
            .spawn(|| serve_port(BufReader::new(agent), 1, || bail!("an unexpected PLUG command")));
        let unplug = || monitor.run("device_del", json!({"id": "late"})).map(drop);
        let late = scope.spawn(move || serve_port(BufReader::new(late), 2, unplug));
        let mut emergency = vec![0; EMERGENCY.len()];
        console.read_exact(&mut emergency)?;
        if emergency.contains(&0) {
            console.by_ref().take(EMERGENCY.len() as u64).read_to_end(&mut emergency)?;
        }
        let console = serve_port(console, 0, || {
            let agent_open = monitor.is_guest_open("agent");
            monitor.plug("late", 3)?;
            ensure!(!agent_open?, "QEMU was not told that the agent's port was closed");
            Ok(())
        });
        Ok(Observed { emergency, echo_count: [console?, join(agent.join())?, join(late.join())?] })
    })
}

/// Serves the host's end of a port until QEMU exits, and returns how many transfers were echoed.
fn serve_port(
    mut port: BufReader<UnixStream>,
    seed: u64,
    plug: impl Fn() -> Result<()>,
) -> Result<usize> {
    let (mut random, mut echo_count, mut plug_result) = (fastrand::Rng::with_seed(seed), 0, Ok(()));
    let mut byte = [0];
    // A fault is kept for the end, so that the kernel is not left waiting.
    while port.read(&mut byte)? != 0 {
        match byte {
            [SEND] => {
                let (mut sent, mut echoed) = ([0; TRANSFER_LEN], [0; TRANSFER_LEN]);
                random.fill(&mut sent);
                port.get_mut().write_all(&sent)?;
                port.read_exact(&mut echoed)?;
                echo_count += usize::from(echoed == sent);
            }
            [PLUG] => plug_result = plug_result.and(plug()),
            _ => port.get_mut().write_all(&byte)?,
        }
    }
    plug_result.map(|()| echo_count)
}

fn join<T>(outcome: thread::Result<Result<T>>) -> Result<T> {
    outcome.map_err(|_| anyhow!("the host's end of a port panicked"))?
}

/// The one QMP connection, which the ports' threads share.
struct Monitor(Mutex<Qmp>);

impl Monitor {
    /// Runs a command and returns its result, or `null` if QEMU exits first.
    fn run(&self, command: &str, arguments: Value) -> Result<Value> {
        match self.0.lock().expect("nothing panics with the lock").execute(command, arguments) {
            Err(error) if !error.is::<Refusal>() => Ok(Value::Null),
            outcome => outcome,
        }
    }

    fn plug(&self, name: &str, number: u8) -> Result<()> {
        let port = json!({
            "driver": "virtserialport", "id": name, "name": name, "chardev": name, "nr": number,
        });
        self.run("device_add", port).map(drop)
    }

    fn is_guest_open(&self, name: &str) -> Result<bool> {
        let all = self.run("query-chardev", json!({}))?;
        let port =
            all.as_array().and_then(|all| all.iter().find(|chardev| chardev["label"] == name));
        port.and_then(|port| port["frontend-open"].as_bool()).context("QEMU does not list the port")
    }
}
