//! A file system device that `virtiofsd` serves.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::shared_directory::{LARGE_FILE, SharedDirectory};
use super::{Fixture, Log};
use crate::interop::daemon::Daemon;

/// It fills the configuration's field, so it has no NUL.
const TAG: &str = "a tag that has all thirty-six bytes.";

pub struct FileSystem {
    daemon: Daemon,
    share: SharedDirectory,
    properties: String,
}

/// Serves `share` in `directory` on the socket `vhost`.
pub fn start_virtiofsd(directory: &Path) -> Result<Daemon> {
    let (socket, mut command) = (directory.join("vhost"), Command::new("virtiofsd"));
    command.arg("--socket-path").arg(&socket).arg("--shared-dir").arg(directory.join("share"));
    // Its namespaces and file handles need privileges that a container may lack.
    command.args(["--sandbox=none", "--inode-file-handles=never"]);
    Daemon::listening(&mut command, &socket)
        .context("the peer comes from `cargo install --locked virtiofsd`")
}

impl FileSystem {
    pub fn new(directory: &Path, qemu: &mut Command) -> Result<Self> {
        let share = SharedDirectory::create(directory, &[LARGE_FILE])?;
        qemu.args(["-object", "memory-backend-memfd,id=ram,size=128M,share=on"]);
        qemu.args(["-m", "128M", "-machine", "memory-backend=ram"]);
        qemu.args(["-chardev", "socket,id=vhost,path=vhost"]);
        Ok(Self {
            daemon: start_virtiofsd(directory)?,
            share,
            properties: format!("chardev=vhost,tag={TAG}"),
        })
    }
}

impl Fixture for FileSystem {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("vhost-user-fs", &self.properties)
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        let expected_lines = [
            ("tag", TAG),
            ("big-endian session", "Err(ReplyByteOrder)"),
            ("major version", "Ok(7)"),
            // `ENOENT` and `EBADF`.
            ("missing file", "Err(2)"),
            ("forgotten node", "Err(9)"),
        ];
        let notes = self.share.check(log, &expected_lines).with_context(|| self.daemon.log())?;
        Ok([vec!["lookup, forget".into()], notes].concat())
    }
}
