//! A stock Debian guest: the cloud kernel, its virtio modules, busybox, and a script.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use walkdir::{DirEntry, WalkDir};

use crate::tools::{output, root, run};

const KERNEL: &str = "linux-image-cloud-amd64";

/// The drivers, and all that they need.
const MODULES: [&str; 10] = [
    "virtio",
    "virtio_ring",
    "virtio_pci_legacy_dev",
    "virtio_pci_modern_dev",
    "virtio_pci",
    "virtio_blk",
    "virtio-rng",
    "failover",
    "net_failover",
    "virtio_net",
];

/// The script's end turns the guest off, since a failure there would otherwise be a long wait.
const INIT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /lib/modules/$(uname -r)
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mv /*.ko /lib/modules/*; depmod; modprobe -a MODULES
sh -e /script || echo the script failed
poweroff -f
";

/// The files of a guest that has yet to boot.
pub struct Guest {
    kernel: PathBuf,
    files: PathBuf,
}

impl Guest {
    /// Keeps its files in `directory`.
    pub fn new(directory: &Path) -> Result<Self> {
        let unpacked =
            unpack_packages().context("the guest needs Debian on x86-64, and its apt lists")?;
        let files = WalkDir::new(&unpacked).into_iter().flatten().map(DirEntry::into_path);
        let files: Vec<_> = files.filter(|path| path.is_file()).collect();
        let find = |part: &str| files.iter().find(|path| path.to_string_lossy().contains(part));
        let kernel = find("/boot/vmlinuz-").context("no kernel was unpacked")?;
        let guest = Self { kernel: kernel.clone(), files: directory.join("guest") };
        fs::create_dir_all(guest.files.join("bin"))?;
        let busybox = find("/bin/busybox").context("no busybox was unpacked")?;
        fs::copy(busybox, guest.files.join("bin/busybox"))?;
        // Newer kernels have some of these built in, and compress the others.
        let mut modules = Vec::new();
        for module in MODULES {
            let name = format!("{module}.ko");
            if let Some(path) = find(&format!("/{name}")) {
                fs::copy(path, guest.files.join(name))?;
                modules.push(module);
            }
        }
        guest.add_file("init", INIT.replace("MODULES", &modules.join(" ")))?;
        fs::set_permissions(guest.files.join("init"), fs::Permissions::from_mode(0o755))?;
        Ok(guest)
    }

    /// Puts a file in the guest's root.
    pub fn add_file(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.files.join(name), bytes)?)
    }

    /// QEMU with 256 MiB and no devices, whose guest runs `script` under `sh -e` and then turns off.
    /// Its console is the standard output.
    pub fn command(&self, script: &str) -> Result<Command> {
        self.add_file("script", script)?;
        let archive = self.files.with_extension("cpio");
        let mut cpio = Command::new("sh");
        cpio.args(["-c", "find . | bin/busybox cpio -o -H newc > ../guest.cpio"]);
        run(cpio.current_dir(&self.files))?;

        let mut qemu = crate::qemu::system("x86_64");
        qemu.args("-accel tcg -M q35 -m 256M -nodefaults -nic none".split(' '));
        qemu.args(["-display", "none", "-serial", "stdio"]);
        qemu.arg("-kernel").arg(&self.kernel).arg("-initrd").arg(archive).arg("-append");
        // On a busy host, the kernel's check of its timer fails.
        qemu.arg(
            "console=ttyS0 quiet no_timer_check mitigations=off cryptomgr.notests ipv6.disable=1",
        );
        Ok(qemu)
    }
}

/// Downloads and unpacks the packages, the first time. That needs no privilege, and is far quicker
/// than installing a kernel.
fn unpack_packages() -> Result<PathBuf> {
    let depends = output(Command::new("apt-cache").args(["depends", KERNEL]))?;
    let kernel = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
    let kernel = kernel.with_context(|| format!("apt knows no {KERNEL}"))?;
    let cache = root().join("target/interop");
    let unpacked = cache.join(kernel);
    if !unpacked.exists() {
        fs::create_dir_all(&cache)?;
        let work = tempfile::tempdir_in(&cache)?;
        let mut apt = Command::new("apt-get");
        apt.args(["download", "-qq", kernel, "busybox-static"]);
        run(apt.current_dir(&work))?;
        let packages = fs::read_dir(&work)?.collect::<Result<Vec<_>, _>>()?;
        let files = work.path().join("files");
        for package in packages {
            run(Command::new("dpkg-deb").arg("--extract").arg(package.path()).arg(&files))?;
        }
        fs::rename(files, &unpacked)?;
    }
    Ok(unpacked)
}
