//! User-mode Linux, whose kernel is its own vhost-user front end, on `virtq-emu serve`.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::daemon::{Daemon, build_virtq_emu};
use super::storage::create_random_image;
use crate::tools::run;

const IMAGE_LEN: usize = 4 << 20;

/// Loading the driver again makes new rings on the same connection.
const INIT: &str = "#!/busybox sh
/busybox --install -s /
export PATH=/
mkdir -p /dev; mount -t devtmpfs dev /dev
insmod /virtio_blk.ko &&
    dd if=/data of=/dev/vda bs=4k oflag=direct && rmmod virtio_blk &&
    insmod /virtio_blk.ko && cmp /data /dev/vda && echo the data matches
poweroff -f
";

pub fn check(directory: &Path) -> Result<String> {
    let root = directory.join("root");
    fs::create_dir(&root)?;
    let mut modules = WalkDir::new("/usr/lib/uml/modules").into_iter().flatten();
    let module = modules.find(|entry| entry.file_name() == "virtio_blk.ko");
    let module = module.context("Debian's `user-mode-linux` is not installed")?;
    fs::copy(module.path(), root.join("virtio_blk.ko"))?;
    fs::copy("/bin/busybox", root.join("busybox")).context("`busybox-static` is not installed")?;
    fs::write(root.join("init"), INIT)?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    let expected = create_random_image(&root.join("data"), IMAGE_LEN)?;
    let archive = "find . | ./busybox cpio -o -H newc > ../initrd";
    run(Command::new("sh").args(["-c", archive]).current_dir(&root))?;

    File::create(directory.join("image"))?.set_len(IMAGE_LEN as u64)?;
    let mut serve = Command::new(build_virtq_emu()?);
    serve.args("serve blk image --socket socket".split(' ')).current_dir(directory);
    let mut server = Daemon::listening(&mut serve, &directory.join("socket"))?;
    // The kernel signals its whole process group when it exits, and must not reach for a terminal.
    let mut kernel = Command::new("setsid");
    kernel.args("linux.uml mem=128M initrd=initrd uml_dir=. con=null con0=null,fd:1".split(' '));
    let mut guest = Daemon::start(kernel.arg("virtio_uml.device=socket:2").current_dir(directory))?;
    guest
        .wait_until("read its data back", |log| log.contains("the data matches"))
        .with_context(|| server.log())?;
    server.wait_until("see the guest power off", |log| log.contains("front end disconnected"))?;

    ensure!(fs::read(directory.join("image"))? == expected, "the image lacks the guest's data");
    let log = server.log();
    ensure!(!log.contains("disconnecting") && !log.contains("virtio 1.4"), "{log}");
    ensure!(log.matches("started: packed").count() == 2, "{log}");
    Ok("4 MiB written on a packed ring, and read back after reloading the driver".into())
}
