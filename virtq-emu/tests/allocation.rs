//! A vhost-user server allocates nothing for a frame or a request, nor to sleep and wake.

#![cfg(vhost_user)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::mem::DropGuard;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use virtq::{Blk, Features, Net, Options};
use virtq_emu::devices::blk::Access;
use virtq_emu::guest::vhost_user::Limits;
use virtq_emu::transport::vhost_user::{Event, Server, Socket};
use virtq_emu::{BlkDevice, Device, Interface, Model, NetDevice, Remote};

thread_local! {
    /// The counter of this thread's allocations, if it is a server's.
    static COUNTER: Cell<Option<&'static AtomicU64>> = const { Cell::new(None) };
}

struct CountingAllocator;

// SAFETY: every call is forwarded to `System`. The default `realloc` calls `alloc`.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        COUNTER.get().inspect(|counter| _ = counter.fetch_add(1, Relaxed));
        // SAFETY: the caller's guarantee.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's guarantee.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// The number of consecutive rounds that must allocate nothing.
const WINDOW_LEN: usize = 100;

/// A reused buffer grows whenever its backlog reaches a new maximum, so early windows may allocate.
const MAX_WINDOWS: usize = 10;

/// Serves `create_device` on each ring format, with and without the checker. `create_driver` returns
/// one round of work.
fn assert_no_steady_allocation<D: Device, R: FnMut(&Remote)>(
    create_device: impl Fn() -> D,
    create_driver: impl Fn(&Remote, Options) -> R,
) {
    let checked = Model::new(Interface::Mmio);
    for model in [checked.clone(), checked.unwatched()] {
        for declined in [Features::empty(), Features::RING_PACKED | Features::IN_ORDER] {
            let counter: &AtomicU64 = Box::leak(Box::default());
            let directory = tempfile::tempdir().unwrap();
            let socket = Socket::bind(directory.path().join("socket")).unwrap();
            let device = create_device();
            let device_type = device.device_type();
            let server = Server::with_model(device, model.clone()).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| {
                    COUNTER.set(Some(counter));
                    let report = |event| assert!(!matches!(event, Event::Violation(_)), "{event}");
                    server.serve(&socket, report).unwrap();
                });
                let _stop = DropGuard::new(&server, Server::stop);
                let limits = Limits { timeout: Duration::from_secs(30), ..Limits::default() };
                let remote = Remote::with_limits(socket.path(), device_type, limits).unwrap();
                let mut run_round = create_driver(&remote, Options::new().without(declined));
                assert_ne!(counter.swap(0, Relaxed), 0, "set-up allocates");
                let count_allocations = |_| {
                    for _ in 0..WINDOW_LEN {
                        run_round(&remote);
                        // Longer than the server polls, so that it sleeps and needs a kick.
                        thread::sleep(Duration::from_micros(200));
                    }
                    counter.swap(0, Relaxed)
                };
                let counts = (0..MAX_WINDOWS).map(count_allocations);
                let counts: Vec<_> = counts.take_while(|&count| count != 0).collect();
                assert!(
                    counts.len() < MAX_WINDOWS,
                    "{counts:?} without {declined:?}, on {model:?}"
                );
            });
        }
    }
}

#[test]
fn looping_frames_allocates_nothing() {
    assert_no_steady_allocation(NetDevice::looped, |remote, options| {
        let mut net = Net::with_options(remote.transport(), remote.platform(), options).unwrap();
        move |remote: &Remote| {
            for len in [64, 1514, 64, 300] {
                net.tx
                    .push(len, |frame| {
                        frame.fill(0xff);
                        Ok(())
                    })
                    .unwrap()
                    .unwrap();
            }
            net.tx.kick().unwrap();
            for len in [64, 1514, 64, 300] {
                assert_eq!(net.rx.receive(&mut [0; 1518], remote.sleep()), Ok(len));
            }
        }
    });
}

#[test]
fn block_requests_allocate_nothing() {
    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(1 << 16).unwrap();
    let open_disk = || BlkDevice::open(image.path(), Access::ReadWrite).unwrap();
    assert_no_steady_allocation(open_disk, |remote, options| {
        let mut disk: Blk =
            Blk::with_options(remote.transport(), remote.platform(), options).unwrap();
        move |remote: &Remote| {
            let mut data = [7; 4096];
            disk.write(8, &data, remote.sleep()).unwrap();
            disk.write_zeroes(8..9, remote.sleep()).unwrap();
            disk.discard(32..40, remote.sleep()).unwrap();
            disk.read(8, &mut data, remote.sleep()).unwrap();
            assert_eq!([data[511], data[512]], [0, 7]);
        }
    });
}
