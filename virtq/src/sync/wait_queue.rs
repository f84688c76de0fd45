//! An intrusive list of waiting tasks. Its nodes live in their futures, so it allocates nothing.

use core::future::poll_fn;
use core::marker::PhantomPinned;
use core::pin::{Pin, pin};
use core::ptr::NonNull;
use core::task::{Poll, Waker};

// The loom models compile this file with their own versions of these two.
use super::{Cell, SpinMutex};

/// An ordered list of tasks that wait for one resource. The first has the turn, and passes it to the
/// next when it finishes or is cancelled.
///
/// It takes a spin lock, so an interrupt handler must not use it. Wakers are called and dropped
/// outside that lock.
///
/// ```
/// use core::sync::atomic::{AtomicBool, Ordering};
/// use virtq::wait::WaitQueue;
///
/// let (queue, is_ready) = (WaitQueue::default(), AtomicBool::new(false));
/// std::thread::scope(|threads| {
///     threads.spawn(|| {
///         is_ready.store(true, Ordering::Release);
///         queue.wake_one();
///     });
///     pollster::block_on(queue.wait_until(|| is_ready.load(Ordering::Acquire).then_some(())));
/// });
/// ```
#[derive(Default)]
pub struct WaitQueue(SpinMutex<Links>);

/// A node's neighbours. In the queue itself, `next` is the first node and `previous` the last.
#[derive(Default)]
struct Links {
    previous: Cell<Link>,
    next: Cell<Link>,
}

type Link = Option<NonNull<Node>>;

/// While `is_linked` is set, the cells are accessed only under the queue's lock.
#[derive(Default)]
struct Node {
    links: Links,
    waker: Cell<Option<Waker>>,
    is_linked: Cell<bool>,
    _pinned: PhantomPinned,
}

// SAFETY: links are followed only under the queue's lock, whichever thread holds it.
unsafe impl Send for Links {}
// SAFETY: every method that takes a shared node holds the queue's lock while it uses the cells.
unsafe impl Sync for Node {}

impl Links {
    /// The links of the node at `link`, or the queue's own for `None`.
    ///
    /// # Safety
    ///
    /// `self` is the locked queue, and the node is in it.
    unsafe fn resolve(&self, link: Link) -> &Self {
        // SAFETY: a node is pinned, and is unlinked under the lock before it is freed.
        link.map_or(self, |node| unsafe { &node.as_ref().links })
    }

    /// Makes `previous` and `next` adjacent.
    ///
    /// # Safety
    ///
    /// As for `resolve`, for both.
    unsafe fn connect(&self, previous: Link, next: Link) {
        // SAFETY: the caller's guarantee.
        unsafe {
            self.resolve(previous).next.set(next);
            self.resolve(next).previous.set(previous);
        }
    }

    fn take_first_waker(&self) -> Option<Waker> {
        // SAFETY: only the lock's holder reaches the queue's links, and the node is in the queue.
        unsafe { self.next.get()?.as_ref() }.waker.take()
    }
}

impl WaitQueue {
    /// Waits to be first in the queue. Then calls `attempt`, and again after each
    /// [`wake_one`](Self::wake_one), until it returns a value.
    pub async fn wait_until<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        let waiter = pin!(self.waiter());
        poll_fn(|context| {
            // The waker is stored first, so that a `wake_one` during the attempt finds it.
            let is_first = waiter.as_ref().enqueue(context.waker());
            is_first.then(&mut attempt).flatten().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Wakes the first task, unless it has been woken and has not yet stored a waker again.
    pub fn wake_one(&self) {
        let waker = self.0.lock().take_first_waker();
        waker.into_iter().for_each(Waker::wake);
    }

    /// Whether no task is in the queue.
    pub fn is_empty(&self) -> bool {
        self.0.lock().next.get().is_none()
    }

    /// A node that is not yet in the queue, for a future that polls by hand.
    pub fn waiter(&self) -> Waiter<'_> {
        Waiter { queue: self, node: Node::default() }
    }
}

/// One task's position in a [`WaitQueue`]. Dropping the first waiter wakes the next.
pub struct Waiter<'a> {
    queue: &'a WaitQueue,
    node: Node,
}

impl Waiter<'_> {
    /// Stores `waker`, joins the back of the queue if not yet in it, and returns whether this waiter
    /// is the first.
    pub fn enqueue(self: Pin<&Self>, waker: &Waker) -> bool {
        self.link(waker, false)
    }

    /// Stores `waker`, and moves to the front of the queue.
    ///
    /// A virtqueue's interrupt wakes only the last task that polled it. Tasks that share one call this
    /// whenever they register for the interrupt. The first waiter is then the one that the interrupt
    /// wakes, and when it leaves, the next one wakes and registers. Either do both under one lock, or
    /// register afterwards and call [`WaitQueue::wake_one`] unless this still [`is_first`](Self::is_first).
    pub fn promote(self: Pin<&Self>, waker: &Waker) {
        self.link(waker, true);
    }

    /// Whether this waiter is the first in the queue.
    pub fn is_first(&self) -> bool {
        self.queue.0.lock().next.get() == Some(NonNull::from(&self.node))
    }

    fn link(self: Pin<&Self>, waker: &Waker, to_front: bool) -> bool {
        let (node, waker) = (&self.node, waker.clone());
        let queue = self.queue.0.lock();
        let replaced = node.waker.replace(Some(waker));
        let was_linked = node.is_linked.replace(true);
        if to_front || !was_linked {
            // SAFETY: the queue is locked, and each link comes from it or from a node in it. `node` is
            // pinned, and its `Drop` unlinks it.
            unsafe {
                if was_linked {
                    queue.connect(node.links.previous.get(), node.links.next.get());
                }
                let (previous, next) =
                    if to_front { (None, queue.next.get()) } else { (queue.previous.get(), None) };
                queue.connect(previous, Some(node.into()));
                queue.connect(Some(node.into()), next);
            }
        }
        let is_first = node.links.previous.get().is_none();
        drop(queue);
        drop(replaced);
        is_first
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        // Only this waiter writes the flag, so reading it needs no lock.
        if !self.node.is_linked.get() {
            return;
        }
        let queue = self.queue.0.lock();
        let previous = self.node.links.previous.get();
        // SAFETY: the queue is locked, and a linked node's neighbours are in it.
        unsafe { queue.connect(previous, self.node.links.next.get()) };
        let successor = if previous.is_none() { queue.take_first_waker() } else { None };
        drop(queue);
        successor.into_iter().for_each(Waker::wake);
    }
}

impl core::fmt::Debug for WaitQueue {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("WaitQueue").finish_non_exhaustive()
    }
}

impl core::fmt::Debug for Waiter<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Waiter").finish_non_exhaustive()
    }
}
