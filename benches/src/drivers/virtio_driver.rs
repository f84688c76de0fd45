//! The `virtio-driver` crate.

use std::hint::black_box;
use std::marker::PhantomData;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result};
use virtio_driver::virtqueue::{Virtqueue, VirtqueueLayout};
use virtio_driver::{
    VhostUser, VirtioBlkConfig, VirtioBlkReqBuf, VirtioFeatureFlags, VirtioTransport, iovec,
};
use virtq::wire::QueueAreas;

use super::{Addresses, Driver, areas, consume_at};
use crate::ram::{Ram, pointer};
use crate::work::{Shape, Work};

/// The crate does not export its address type, so the only identity translator to be had is that of
/// its vhost-user transport, which must connect to something.
struct Translators(VhostUser<VirtioBlkConfig, VirtioBlkReqBuf>);

thread_local! {
    static TRANSLATORS: Translators = Translators::new().unwrap();
}

impl Translators {
    fn new() -> Result<Self> {
        struct Daemon(Child);

        impl Drop for Daemon {
            fn drop(&mut self) {
                // It may have exited already.
                let _ = self.0.kill().and_then(|()| self.0.wait());
            }
        }

        let directory = tempfile::tempdir()?;
        let daemon = Command::new("qemu-storage-daemon")
            .args(["--blockdev", "driver=null-co,node-name=disk", "--export"])
            .arg("type=vhost-user-blk,id=disk,node-name=disk,addr.type=unix,addr.path=socket")
            .current_dir(&directory)
            .spawn();
        let _daemon = Daemon(daemon.context("cannot run `qemu-storage-daemon`; is it installed?")?);
        let socket = directory.path().join("socket").display().to_string();
        let connect = |_| {
            std::thread::sleep(Duration::from_millis(20));
            VhostUser::new(&socket, VirtioFeatureFlags::VERSION_1.bits()).ok()
        };
        (0..500).find_map(connect).map(Self).context("cannot connect to `qemu-storage-daemon`")
    }
}

pub struct VirtioDriver<S> {
    /// Each request's context is its buffer's address.
    queue: Virtqueue<'static, u64>,
    buffers: Addresses,
    touch: bool,
    shape: PhantomData<S>,
}

impl<S> VirtioDriver<S> {
    pub fn new(ram: &Ram, work: &Work) -> Self {
        let features = VirtioFeatureFlags::from_bits_truncate(work.features.bits());
        let len = VirtqueueLayout::new::<u64>(1, work.size.into(), features).unwrap().end_offset;
        // SAFETY: `take` returns these bytes once, and they stay mapped while the contestant runs. The device
        // accesses them too, but `Virtqueue::new` accepts only a `&mut [u8]`.
        let memory = unsafe { std::slice::from_raw_parts_mut(pointer(ram.take(len, 4096)), len) };
        let translator = TRANSLATORS.with(|translators| translators.0.iova_translator());
        let mut queue = Virtqueue::new(translator, memory, work.size, features).unwrap();
        queue.set_used_notif_enabled(false);
        Self { queue, buffers: Addresses::new(ram, work), touch: work.touch, shape: PhantomData }
    }
}

impl<S: Shape> Driver for VirtioDriver<S> {
    fn areas(&self) -> QueueAreas {
        let queue = &self.queue;
        let pointers = [queue.desc_table_ptr(), queue.driver_area_ptr(), queue.device_area_ptr()];
        areas(queue.queue_size(), pointers.map(|pointer| pointer.addr() as u64))
    }

    #[inline(never)]
    fn offer(&mut self, count: usize) {
        for _ in 0..count {
            let (number, mut address) = self.buffers.take();
            let added = self.queue.add_request(|context, add| {
                *context = address;
                S::nth(number).parts(|len, writable| {
                    add(iovec { iov_base: pointer(address), iov_len: len }, writable).unwrap();
                    address += len as u64;
                });
                Ok(())
            });
            added.unwrap();
        }
        black_box(self.queue.avail_notif_needed());
    }

    #[inline(never)]
    fn collect(&mut self) -> usize {
        let mut count = 0;
        for done in self.queue.completions() {
            if self.touch {
                // SAFETY: the request has completed.
                unsafe { consume_at(done.req) };
            }
            count += 1;
        }
        count
    }
}
