//! The event loop, which accepts connections, handles messages and kicks, and runs the device.

use std::any::Any;
use std::fmt;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Wake;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use crossbeam::utils::Backoff;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use virtq::wire::Features;

use super::connection::Connection;
use super::event::Event;
use super::session::Session;
use super::socket::Socket;
use super::vring::Kick;
use super::waker::ThreadWaker;
use crate::faults::{Fault, Quirk};
use crate::state::lock;
use crate::{Device, Interface, Model, Personality, Trace};

/// How long the device polls empty rings, with kicks suppressed, before it sleeps. Sleeping costs the
/// driver a kick and the device a wake-up, which together take about as long.
const BUSY_POLL_DURATION: Duration = Duration::from_micros(50);

/// How long a busy device serves between polls of its socket and of sleeping queues' kicks.
const TIME_SLICE: Duration = Duration::from_micros(200);

/// The indices of the descriptors that a connected server polls. One for each kick follows them.
const MESSAGE_INDEX: usize = 0;
const WAKER_INDEX: usize = 1;
const LISTENER_INDEX: usize = 2;
const FIRST_KICK_INDEX: usize = 3;

/// The maximum number of descriptors in one poll. A device has at most 64 queues.
const MAX_POLLED: usize = FIRST_KICK_INDEX + 64;

/// The quirks and faults that a [`Server`] leaves out, because they act through registers, which
/// are the front end's.
pub fn unavailable() -> Personality {
    use Fault::*;
    let quirks = [Quirk::SlowReset, Quirk::TinyQueues, Quirk::ConfigChanges].map(Personality::from);
    let faults = [RefuseFeatures, NoQueues, UnstableConfig, EndlessReset].map(Personality::from);
    quirks.into_iter().chain(faults).fold(Personality::default(), Personality::with)
}

/// Serves a device to one front end after another. The [module](super) has an example.
pub struct Server<D> {
    session: Arc<Mutex<Session>>,
    /// Held while waiting for the session, so that a busy device cannot starve other threads.
    fairness_lock: Mutex<()>,
    waker: Arc<ThreadWaker>,
    is_stopped: AtomicBool,
    /// Held while serving, since a device has one driver.
    serving: Mutex<()>,
    device: PhantomData<fn() -> D>,
}

impl<D: Device> Server<D> {
    /// Offers split and packed rings, with the live ring checker on.
    pub fn new(device: D) -> io::Result<Self> {
        Self::with_model(device, Model::new(Interface::Mmio))
    }

    /// Takes its features, personality and checks from `model`, less what vhost-user cannot carry.
    /// The model's interface is ignored.
    ///
    /// [`Model::unwatched`] turns off the live ring checker, as `virtq-emu serve --unchecked` does.
    /// Every index, address and length from the guest is still validated.
    ///
    /// ```
    /// use virtq_emu::transport::vhost_user::Server;
    /// use virtq_emu::{Interface, Model, NetDevice};
    ///
    /// let server = Server::with_model(NetDevice::looped(), Model::new(Interface::Mmio).unwatched())?;
    /// assert_eq!(server.with(|device| device.counts().sent), 0);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn with_model(mut device: D, mut model: Model) -> io::Result<Self> {
        model.interface = Interface::Mmio;
        model.personality = model.personality.without(unavailable());
        let model = model.with(Features::ANY_LAYOUT).without(
            Features::NOTIFICATION_DATA | Features::RING_RESET | Features::ACCESS_PLATFORM,
        );
        let waker = ThreadWaker::new()?;
        device.attach(Arc::clone(&waker).into());
        Ok(Self {
            session: Arc::new(Mutex::new(Session::new(Box::new(device), model))),
            fairness_lock: Mutex::new(()),
            waker,
            is_stopped: AtomicBool::new(false),
            serving: Mutex::new(()),
            device: PhantomData,
        })
    }

    /// Records the device's events in `trace`. It then runs the ring checker even if it is
    /// [unwatched](Model::unwatched).
    #[must_use]
    pub fn with_trace(self, trace: &Trace) -> Self {
        self.lock_session().state.start_trace(trace);
        self
    }

    /// Inspects or changes the device model, from any thread. A front end that negotiated
    /// `BACKEND_REQ` and `CONFIG` is notified of a change to the configuration.
    pub fn with<T>(&self, action: impl FnOnce(&mut D) -> T) -> T {
        let state = &mut self.lock_session().state;
        let device: &mut dyn Any = &mut *state.device;
        let value = action(device.downcast_mut().expect("the device keeps its type"));
        state.refresh_config();
        self.waker.wake_by_ref();
        value
    }

    /// Makes the current and any later call of [`serve`](Self::serve) return.
    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        self.waker.wake_by_ref();
    }

    /// Serves the front ends that connect to `socket`, one at a time, until it is
    /// [stopped](Self::stop). Nothing that one of them does is an error. The device waits while
    /// `report` runs.
    pub fn serve(&self, socket: &Socket, mut report: impl FnMut(Event)) -> io::Result<()> {
        let _serving = lock(&self.serving);
        while !self.is_stopped.load(Relaxed) {
            poll_readable([socket.listener.as_fd(), self.waker.as_fd()].map(Some), None)?;
            self.waker.clear()?;
            let stream = match socket.listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(error),
            };
            report(Event::Connected);
            let result = Connection::new(stream, &self.session)
                .and_then(|connection| self.serve_connection(connection, socket, &mut report));
            let mut session = self.lock_session();
            if let Err(reason) = result {
                session.refuse(&reason);
            }
            session.disconnect();
            let events = session.events.take();
            drop(session);
            events.into_iter().for_each(&mut report);
        }
        Ok(())
    }

    fn lock_session(&self) -> MutexGuard<'_, Session> {
        let _next = lock(&self.fairness_lock);
        lock(&self.session)
    }

    /// Serves one front end until it disconnects. Only messages and events allocate.
    fn serve_connection(
        &self,
        mut connection: Connection,
        socket: &Socket,
        report: &mut impl FnMut(Event),
    ) -> io::Result<()> {
        let (mut poll_until, mut idle_since) = (Instant::now(), Instant::now());
        let mut listener = Some(socket.listener.as_fd());
        let mut kicks = Vec::with_capacity(MAX_POLLED);
        while !self.is_stopped.load(Relaxed) {
            let mut session = self.lock_session();
            let is_busy = serve_time_slice(&mut session, &mut poll_until)?;
            kicks.clear();
            kicks.extend(session.list_kicks().map(|(queue, kick)| (queue, kick.clone())));
            let (idle_timeout, events) = (session.idle_timeout(), session.events.take());
            drop(session);
            events.into_iter().for_each(&mut *report);

            let timeout = if is_busy {
                idle_since = Instant::now();
                Some(Duration::ZERO)
            } else {
                idle_timeout.map(|timeout| timeout.saturating_sub(idle_since.elapsed()))
            };
            let own = [Some(connection.stream.as_fd()), Some(self.waker.as_fd()), listener];
            let files = own.into_iter().chain(kicks.iter().map(|(_, kick)| kick.as_fd()));
            let is_ready = poll_readable(files, timeout)?;
            if is_ready[WAKER_INDEX] {
                self.waker.clear()?;
            }
            // Before the kicks: a driver may have changed its memory table, and then kicked.
            if is_ready[MESSAGE_INDEX] {
                if connection.receive()? {
                    continue;
                }
                return Ok(());
            }
            // After the messages, since this front end may have disconnected.
            if is_ready[LISTENER_INDEX] {
                listener = None;
                report(Event::Waiting);
            }
            let mut session = self.lock_session();
            for ((queue, kick), &is_ready) in kicks.iter().zip(&is_ready[FIRST_KICK_INDEX..]) {
                match kick {
                    Kick::Notifier(_) if !is_ready => continue,
                    Kick::Notifier(notifier) => notifier.clear().map_err(|error| {
                        io::Error::other(format!("queue {queue}'s kick cannot be read: {error}"))
                    })?,
                    Kick::Polled => {}
                }
                session.handle_kick(*queue);
            }
            if idle_timeout.is_some_and(|timeout| idle_since.elapsed() >= timeout) {
                session.check_stalls();
                idle_since = Instant::now();
            }
        }
        // The guest outlives this server, and the front end may reconnect to another.
        self.lock_session().suspend();
        Ok(())
    }
}

/// Serves batches for up to a [`TIME_SLICE`], and polls empty rings until `poll_until`, which each
/// batch extends. Returns `false` once the rings are empty and kicks are enabled.
fn serve_time_slice(session: &mut Session, poll_until: &mut Instant) -> io::Result<bool> {
    let (mut now, backoff) = (Instant::now(), Backoff::new());
    let end = now + TIME_SLICE;
    while now < end {
        let enables_kicks = now >= *poll_until;
        let is_busy = session.serve_batch(enables_kicks)?;
        now = Instant::now();
        if is_busy {
            *poll_until = now + BUSY_POLL_DURATION;
            backoff.reset();
        } else if enables_kicks {
            return Ok(false);
        } else {
            backoff.snooze();
        }
    }
    Ok(true)
}

/// Sleeps until one of `files` is readable or `timeout` expires, and returns which are readable.
fn poll_readable<'a>(
    files: impl IntoIterator<Item = Option<BorrowedFd<'a>>>,
    timeout: Option<Duration>,
) -> io::Result<[bool; MAX_POLLED]> {
    let (indices, mut polled): (ArrayVec<_, MAX_POLLED>, ArrayVec<_, MAX_POLLED>) = files
        .into_iter()
        .enumerate()
        .filter_map(|(index, file)| Some((index, PollFd::from_borrowed_fd(file?, PollFlags::IN))))
        .unzip();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match poll(&mut polled, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    let mut is_ready = [false; MAX_POLLED];
    for (index, file) in indices.into_iter().zip(&polled) {
        is_ready[index] = !file.revents().is_empty();
    }
    Ok(is_ready)
}

impl<D> fmt::Debug for Server<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("is_stopped", &self.is_stopped).finish_non_exhaustive()
    }
}
