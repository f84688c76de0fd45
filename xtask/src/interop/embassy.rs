//! `examples/embassy` on QEMU: DHCP, TCP and a link change under `embassy-net`.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::thread;

use anyhow::{Result, anyhow, ensure};
use serde_json::json;

use crate::qemu::guest::Guest;
use crate::qemu::system;
use crate::tools::{cargo_for, root, run};

const TARGET: &str = "riscv64gc-unknown-none-elf";
const CHUNK_COUNT: u8 = 32;
const CHUNK_LEN: usize = 8192;

pub fn check(directory: &Path) -> Result<String> {
    let output_directory = root().join("examples/kernel/target");
    let mut cargo = cargo_for("build", TARGET, "core,alloc")?;
    cargo.current_dir(root().join("examples/embassy"));
    run(cargo.args(["--quiet", "--release", "--target-dir"]).arg(&output_directory))?;
    let kernel = output_directory.join(TARGET).join("release/embassy-kernel");
    for is_packed in [false, true] {
        boot_kernel(&kernel, directory, is_packed)?;
    }
    Ok("DHCP, 256 KiB each way over TCP and a link change, on a legacy split ring and a packed one"
        .into())
}

fn boot_kernel(kernel: &Path, directory: &Path, is_packed: bool) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let arguments = format!(
        "-M virt -bios none -accel tcg -display none -serial stdio -global virtio-mmio.force-legacy={} \
         -netdev user,id=user,restrict=on,ipv6=off,guestfwd=tcp:10.0.2.100:7-tcp:{} \
         -device virtio-net-device,netdev=user,id=nic,packed={is_packed}",
        !is_packed,
        listener.local_addr()?
    );
    let server = thread::spawn(move || invert_chunks(&listener));
    let mut qemu = system("riscv64");
    Guest::configure_command(&mut qemu, directory);
    qemu.args(arguments.split(' ')).arg("-kernel").arg(kernel);
    let mut log = String::new();
    let status = Guest::start(qemu, directory)?.read_output(|line, guest| {
        log += &format!("{line}\n");
        if line.starts_with("waiting for the link") {
            guest.execute("set_link", json!({ "name": "nic", "up": false }))?;
        }
        Ok(())
    });
    ensure!(status.as_ref().is_ok_and(|status| status.success()), "{status:?} after:\n{log}");
    for expected in
        ["network device: negotiated", "MRG_RXBUF", "leased 10.0.2.15/24", "waiting for the link"]
    {
        ensure!(log.contains(expected), "no `{expected}` in:\n{log}");
    }
    ensure!(log.contains("RING_PACKED") == is_packed, "the wrong ring format in:\n{log}");
    Ok(server.join().map_err(|_| anyhow!("the server received wrong data"))??)
}

/// Serves the one connection that QEMU makes as it starts.
fn invert_chunks(listener: &TcpListener) -> io::Result<()> {
    let (mut stream, _) = listener.accept()?;
    stream.set_nodelay(true)?;
    for index in 0..CHUNK_COUNT {
        let mut chunk = [0; CHUNK_LEN];
        stream.read_exact(&mut chunk)?;
        assert!(chunk == [index; CHUNK_LEN], "chunk {index} is wrong");
        stream.write_all(&[!index; CHUNK_LEN])?;
    }
    Ok(())
}
