//! A reset of `qemu-storage-daemon` while its disk is slow. It replies to `GET_VRING_BASE` at once, and
//! goes on writing to the buffers of the requests that it has taken.

use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use virtq::blk::Request;
use virtq::{Blk, Buffer, DeviceType, Wait};
use virtq_emu::Remote;

use super::daemon::Daemon;
use super::storage::create_random_image;

const REQUEST_COUNT: u64 = 4;

/// Longer than the throttled disk takes over all the requests.
const SETTLE_TIME: Duration = Duration::from_millis(1500);

pub fn check(directory: &Path) -> Result<String> {
    create_random_image(&directory.join("image"), 1 << 20)?;
    let mut command = Command::new("qemu-storage-daemon");
    command.args([
        "--object=throttle-group,id=slow,x-iops-total=4",
        "--blockdev=file,node-name=file,filename=image",
        "--blockdev=throttle,node-name=disk,throttle-group=slow,file=file",
        "--export=vhost-user-blk,id=export,node-name=disk,addr.type=unix,addr.path=socket",
    ]);
    let socket = directory.join("socket");
    let daemon = Daemon::listening(command.current_dir(directory), &socket)?;

    let remote = Remote::connect(&socket, DeviceType::BLOCK)?;
    let mut disk = Blk::new(remote.transport(), remote.platform())?;
    for sector in 0..REQUEST_COUNT {
        let request = Request::read(sector, Buffer::new(&remote.platform(), 512)?);
        disk.submit(request).map_err(|rejected| rejected.error)?;
    }
    disk.kick();
    // After the first completion, the daemon has taken the other requests too.
    let mut wait = remote.spin();
    while disk.pop()?.is_none() {
        ensure!(!wait.expired(), "no request was completed\n{}", daemon.log());
        wait.pause();
    }
    // Unlike closing the driver, a new transport resets the device without waiting for requests.
    let _transport = remote.transport();
    remote.check().with_context(|| daemon.log())?;
    drop(disk);

    let allocate = |_| Buffer::new(&remote.platform(), 512);
    let mut buffers = (0..1024).map(allocate).collect::<Result<Vec<_>, _>>()?;
    buffers.iter_mut().for_each(|buffer| buffer.fill(0xa5));
    thread::sleep(SETTLE_TIME);
    let changed =
        buffers.iter().flat_map(|buffer| buffer.iter()).filter(|&&byte| byte != 0xa5).count();
    ensure!(changed == 0, "the daemon overwrote {changed} bytes of memory that was reused");
    Ok("memory that is reused after a reset with reads in flight stays untouched".into())
}
