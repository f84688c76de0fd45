//! Our block driver, and the subcommands that use it, against `qemu-storage-daemon`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use itertools::iproduct;
use virtq::{Blk, DeviceType, Features, Options, Wait};
use virtq_emu::Remote;

use super::daemon::{Daemon, build_virtq_emu};
use crate::tools::output;

const IMAGE_LEN: usize = 8 << 20;

/// Exports `image` for writing. `file` and `export` are further options, each with its comma.
pub fn start_storage_daemon(
    image: &Path,
    socket: &Path,
    file: &str,
    export: &str,
) -> Result<Daemon> {
    let [image_path, socket_path] =
        [image, socket].map(|path| path.to_string_lossy().replace(',', ",,"));
    let mut command = Command::new("qemu-storage-daemon");
    command.args(["--object", "iothread,id=io", "--blockdev"]);
    command.arg(format!("driver=file,node-name=disk,discard=unmap,filename={image_path}{file}"));
    command.arg("--export").arg(format!(
        "type=vhost-user-blk,id=export,node-name=disk,writable=on,\
         addr.type=unix,addr.path={socket_path}{export}"
    ));
    Daemon::listening(&mut command, socket)
}

/// Fills a file with seeded bytes, and returns them.
pub fn create_random_image(path: &Path, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    fs::write(path, &bytes)?;
    Ok(bytes)
}

pub fn check(directory: &Path) -> Result<String> {
    let [image, socket, copy] = ["image", "socket", "copy"].map(|name| directory.join(name));
    let mut expected = create_random_image(&image, IMAGE_LEN)?;
    let daemon = start_storage_daemon(&image, &socket, "", "")?;

    let remote = Remote::connect(&socket, DeviceType::BLOCK)?;
    let mut rng = fastrand::Rng::with_seed(0);
    let optional = [Features::INDIRECT_DESC, Features::EVENT_IDX];
    let [indirect, event] = optional.map(|feature| [Features::empty(), feature]);
    // Each driver after the first finds the back end as a guest's reboot leaves it.
    for (indirect, event, sleeps) in iproduct!(indirect, event, [false, true]) {
        let options = Options::new().without(indirect | event);
        let mut run_driver = || {
            let mut disk = Blk::with_options(remote.transport(), remote.platform(), options)?;
            let negotiated = disk.device().features() & Features::from_iter(optional);
            ensure!(
                negotiated == Features::from_iter(optional) - indirect - event,
                "the driver negotiated {negotiated:?}"
            );
            match sleeps {
                true => run_random_requests(&mut disk, &mut expected, &mut rng, || remote.sleep()),
                false => run_random_requests(&mut disk, &mut expected, &mut rng, || remote.spin()),
            }
        };
        let result = run_driver();
        let result = remote.check().map_err(Into::into).and(result);
        result.with_context(|| format!("with {options:?}, sleeping {sleeps}\n{}", daemon.log()))?;
        ensure!(fs::read(&image)? == expected, "the image is wrong after {options:?}");
    }
    ensure!(remote.interrupts() != 0, "the back end never woke the driver");
    drop(remote);

    let program = build_virtq_emu()?;
    let command = |name| {
        let mut command = Command::new(&program);
        command.args([name, "--socket"]).arg(&socket);
        command
    };
    output(command("run").arg("--out").arg(&copy))?;
    ensure!(fs::read(&copy)? == expected, "`run --socket` saved the wrong bytes");
    output(command("bench").args(["--ring=split", "--in-order=off", "--rounds=1", "--time=20ms"]))?;
    ensure!(fs::read(&image)? == expected, "`run` or `bench` changed the image");
    Ok("8 drivers in turn, polling and sleeping; then run and bench".into())
}

/// Reads, writes and zeroes at random, and keeps `expected` as the disk should be.
fn run_random_requests<W: Wait>(
    disk: &mut Blk,
    expected: &mut [u8],
    rng: &mut fastrand::Rng,
    wait: impl Fn() -> W,
) -> Result<()> {
    ensure!(disk.capacity().0 * 512 == expected.len() as u64, "the capacity is wrong");
    for _ in 0..200 {
        let first = rng.u64(..disk.capacity().0);
        let end = disk.capacity().0.min(first + rng.u64(1..=256));
        let bytes = &mut expected[first as usize * 512..end as usize * 512];
        match rng.u8(..5) {
            0 => {
                bytes.fill(0);
                disk.write_zeroes(first..end, wait())?;
            }
            1 | 2 => {
                rng.fill(bytes);
                disk.write(first, bytes, wait())?;
            }
            _ => {
                let mut read = vec![0; bytes.len()];
                disk.read(first, &mut read, wait())?;
                ensure!(read == bytes, "sectors {first} to {end} read wrong");
            }
        }
    }
    Ok(disk.flush(wait())?)
}
