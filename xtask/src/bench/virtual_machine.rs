//! QEMU running `benches/kernel` with one device, and the host's side of that device.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;
use std::{iter, thread};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use tempfile::NamedTempFile;

use crate::tools::{cargo_for, root, run};

/// The kernel runs in machine mode, which KVM does not provide.
pub const ACCELERATOR: &str = "tcg";

const TARGET: &str = "riscv64gc-unknown-none-elf";

/// The kernel expects these two values.
const DISK_SIZE: u64 = 16 << 20;
const TCP_FILL: u8 = 0x5a;

/// Only a kernel that hangs reaches this.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub enum Device {
    Disk { is_cached: bool },
    Network,
}

/// The kernel's reply to a command.
pub struct Sample {
    pub elapsed: Duration,
    pub register_accesses: u64,
    pub interrupts: u64,
}

/// Returns the path of the kernel's ELF file.
pub fn build_kernel() -> Result<PathBuf> {
    let source_directory = root().join("benches/kernel");
    let target_directory = source_directory.join("target");
    let mut cargo = cargo_for("build", TARGET, "core")?;
    run(cargo
        .current_dir(source_directory)
        .args(["--quiet", "--release", "--target-dir"])
        .arg(&target_directory))?;
    Ok(target_directory.join(TARGET).join("release/bench-kernel"))
}

/// Dropping it ends QEMU.
pub struct VirtualMachine {
    qemu: Child,
    serial: BufReader<UnixStream>,
    _image: Option<NamedTempFile>,
}

impl VirtualMachine {
    pub fn boot(kernel: &Path, device: Device) -> Result<Self> {
        let mut qemu = Command::new("qemu-system-riscv64");
        qemu.args("-M virt -bios none -nic none -nodefaults -no-reboot -display none".split(' '));
        qemu.args(["-accel", ACCELERATOR, "-serial", "stdio"]);
        qemu.args(["-global", "virtio-mmio.force-legacy=false", "-kernel"]).arg(kernel);
        let mut image = None;
        match device {
            Device::Disk { is_cached } => {
                // The temporary directory may be a tmpfs, where `cache=none` reaches no disk.
                let directory = kernel.parent().context("the kernel is in a directory")?;
                let name = image.insert(create_image(directory)?).path().strip_prefix(directory)?;
                let cache = if is_cached { "writeback" } else { "none" };
                let drive =
                    format!("if=none,id=disk,format=raw,cache={cache},file={}", name.display());
                qemu.current_dir(directory);
                qemu.args(["-drive", &drive, "-device", "virtio-blk-device,drive=disk"]);
            }
            Device::Network => {
                let forward =
                    format!("guestfwd=tcp:10.0.2.100:7-tcp:{},nodelay=on", start_tcp_server()?);
                // A comma in an option's value is written twice.
                let netdev =
                    format!("user,id=user,restrict=on,ipv6=off,{}", forward.replace(',', ",,"));
                qemu.args(["-netdev", &netdev, "-device", "virtio-net-device,netdev=user"]);
            }
        }
        let (serial, guest_end) = UnixStream::pair()?;
        serial.set_read_timeout(Some(TIMEOUT))?;
        qemu.stdin(OwnedFd::from(guest_end.try_clone()?)).stdout(OwnedFd::from(guest_end));
        let child = qemu.spawn().context("cannot run `qemu-system-riscv64`; is it installed?")?;
        // Closes this process's copies of `guest_end`, so that QEMU's exit ends a read.
        drop(qemu);
        let mut machine = Self { qemu: child, serial: BufReader::new(serial), _image: image };
        let greeting = machine.read_line()?;
        ensure!(greeting == "ready", "the kernel printed {greeting:?}, expected \"ready\"");
        Ok(machine)
    }

    /// Runs one of the commands that `benches/kernel/src/main.rs` describes.
    pub fn run_command(&mut self, command: &str) -> Result<Sample> {
        writeln!(self.serial.get_mut(), "{command}")?;
        let reply = self.read_line().with_context(|| format!("command {command:?}"))?;
        let Some((Ok(nanoseconds), Ok(register_accesses), Ok(interrupts))) =
            reply.split(' ').map(str::parse).collect_tuple()
        else {
            // A panic message continues until QEMU exits.
            let rest = iter::from_fn(|| self.read_line().ok()).join("\n");
            bail!("command {command:?} failed: {reply}\n{rest}");
        };
        Ok(Sample { elapsed: Duration::from_nanos(nanoseconds), register_accesses, interrupts })
    }

    fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        let len = self.serial.read_line(&mut line);
        ensure!(len.with_context(|| format!("no reply within {TIMEOUT:?}"))? != 0, "QEMU exited");
        Ok(line.trim_end().into())
    }
}

impl Drop for VirtualMachine {
    fn drop(&mut self) {
        // Both do nothing if QEMU has exited.
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}

/// Creates an image in which each 64-bit word holds its own byte offset.
fn create_image(directory: &Path) -> Result<NamedTempFile> {
    let mut image = NamedTempFile::new_in(directory)?;
    let words = (0..DISK_SIZE / 8).map(|index| (index * 8).to_le_bytes()).collect_vec();
    image.write_all(words.as_flattened())?;
    // Writeback during a round would add to its time.
    image.as_file().sync_data()?;
    Ok(image)
}

/// Serves the one connection that QEMU makes, until QEMU exits.
fn start_tcp_server() -> Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr()?;
    thread::spawn(move || serve_transfers(&listener));
    Ok(address)
}

/// The protocol is described in `benches/kernel/src/tcp.rs`.
fn serve_transfers(listener: &TcpListener) -> io::Result<!> {
    const CHUNK: usize = 64 << 10;
    let (mut stream, _) = listener.accept()?;
    stream.set_nodelay(true)?;
    let (expected, mut received) = (vec![TCP_FILL; CHUNK], vec![0; CHUNK]);
    let split_into_chunks =
        |len: usize| (0..len).step_by(CHUNK).map(move |start| CHUNK.min(len - start));
    loop {
        let mut header = [[0; 8]; 2];
        stream.read_exact(header.as_flattened_mut())?;
        let [receive_len, send_len] = header.map(|bytes| u64::from_le_bytes(bytes) as usize);
        for len in split_into_chunks(receive_len) {
            stream.read_exact(&mut received[..len])?;
            assert!(
                received[..len] == expected[..len],
                "the guest sent a byte other than {TCP_FILL:#x}"
            );
        }
        split_into_chunks(send_len).try_for_each(|len| stream.write_all(&expected[..len]))?;
    }
}
