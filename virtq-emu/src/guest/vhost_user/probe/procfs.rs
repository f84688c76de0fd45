//! What `/proc` shows of a back end: its processes, and whether they have work left.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, mem};

use rustix::process::Pid;

/// A thread that has used this much processor time, and still runs, is polling. Back ends use up to 4 ms
/// on one ring, and a running thread's first sample can be one scheduler tick old, which is up to 10 ms.
const POLLING_TIME: Duration = Duration::from_millis(20);

fn list_thread_directories(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid())).into_iter().flatten();
    entries.flatten().map(|entry| entry.path())
}

pub(super) fn list_children(pid: Pid) -> Vec<Pid> {
    let lists = list_thread_directories(pid).map(|path| fs::read_to_string(path.join("children")));
    let list: String = lists.flatten().collect();
    list.split_whitespace().filter_map(|word| Pid::from_raw(word.parse().ok()?)).collect()
}

/// Returns `root` and its descendants.
pub(super) fn list_process_tree(root: Pid) -> Vec<Pid> {
    let (mut tree, mut index) = (vec![root], 0);
    while let Some(&pid) = tree.get(index) {
        tree.extend(list_children(pid));
        index += 1;
    }
    tree
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    /// Every thread has slept since the previous sample.
    Asleep,
    /// Every other thread has had [`POLLING_TIME`] since the first sample.
    Polling,
    /// A thread is working, waits for a processor or a disk, or has just exited.
    Busy,
}

/// One thread's scheduler state and processor time.
#[derive(Clone, Copy)]
struct ThreadSample {
    state: u8,
    run_time: Duration,
}

/// Returns `None` if the thread has exited, or is not visible.
fn read_thread_sample(directory: &Path) -> Option<ThreadSample> {
    let stat = fs::read(directory.join("stat")).ok()?;
    // The state follows the thread's name, which may hold any byte.
    let state = *stat.rsplit(|&byte| byte == b')').next()?.get(1)?;
    let schedstat = fs::read_to_string(directory.join("schedstat")).ok()?;
    let run_time = Duration::from_nanos(schedstat.split(' ').next()?.parse().ok()?);
    Some(ThreadSample { state, run_time })
}

/// Tells a back end that has finished from one that has not yet been scheduled, which elapsed time cannot.
///
/// Threads are read one after another, so one may wake another that has been read already. That shows only
/// in the first thread: it has run since the previous sample, or it has exited.
pub(super) struct ActivityMonitor {
    root: Option<Pid>,
    /// The processor time of each thread of the previous sample, at its first sample and at that one.
    run_times: HashMap<PathBuf, [Duration; 2]>,
}

impl ActivityMonitor {
    pub(super) fn new(root: Option<Pid>) -> Self {
        Self { root, run_times: HashMap::new() }
    }

    /// Returns `None` if no thread of the process is visible.
    pub(super) fn sample_activity(&mut self) -> Option<Activity> {
        let threads = list_process_tree(self.root?).into_iter().flat_map(list_thread_directories);
        self.classify_threads(threads.collect(), read_thread_sample)
    }

    fn classify_threads(
        &mut self,
        directories: BTreeSet<PathBuf>,
        read_sample: impl Fn(&Path) -> Option<ThreadSample>,
    ) -> Option<Activity> {
        let (mut earlier, listed_count) = (mem::take(&mut self.run_times), directories.len());
        let classify_thread = |directory: PathBuf| {
            let ThreadSample { state, run_time } = read_sample(&directory)?;
            let [first, previous] = earlier.remove(&directory).unwrap_or([run_time, Duration::MAX]);
            self.run_times.insert(directory, [first, run_time]);
            Some(match state {
                b'D' => Activity::Busy,
                _ if state != b'R' && run_time == previous => Activity::Asleep,
                _ if run_time.saturating_sub(first) >= POLLING_TIME => Activity::Polling,
                _ => Activity::Busy,
            })
        };
        let activity = directories.into_iter().filter_map(classify_thread).max()?;
        // A listing can skip threads while one exits, so one that is no longer listed counts too.
        let has_exited_thread = self.run_times.len() != listed_count || !earlier.is_empty();
        Some(if has_exited_thread { Activity::Busy } else { activity })
    }
}

#[cfg(test)]
mod tests {
    use super::Activity::{Asleep, Busy, Polling};
    use super::*;

    /// A listed thread's name, and its state and processor time unless it exits before it is read.
    type Thread = (&'static str, Option<(u8, Duration)>);

    const SLEEPING: Thread = ("main", Some((b'S', Duration::ZERO)));
    const RUNNABLE: Thread = ("timer", Some((b'R', Duration::ZERO)));
    const EXITING: Thread = ("timer", None);

    fn classify_samples<const N: usize>(samples: [&[Thread]; N]) -> [Option<Activity>; N] {
        let mut monitor = ActivityMonitor::new(None);
        samples.map(|threads| {
            let directories = threads.iter().map(|(name, _)| name.into()).collect();
            monitor.classify_threads(directories, |directory| {
                let (state, run_time) = threads.iter().find(|(name, _)| directory == *name)?.1?;
                Some(ThreadSample { state, run_time })
            })
        })
    }

    #[test]
    fn a_thread_that_exits_may_have_woken_one_that_was_read_as_asleep() {
        let expected = [Busy, Busy, Asleep].map(Some);
        let [with_runnable, with_exiting] = [RUNNABLE, EXITING].map(|thread| [SLEEPING, thread]);
        assert_eq!(classify_samples([&with_runnable, &with_exiting, &[SLEEPING]]), expected);
        assert_eq!(classify_samples([&[SLEEPING], &with_exiting, &[SLEEPING]]), expected);
        assert_eq!(classify_samples([&with_runnable, &[SLEEPING], &[SLEEPING]]), expected);
    }

    #[test]
    fn a_runnable_thread_is_busy_until_it_has_had_the_polling_time() {
        let [halfway, complete] =
            [POLLING_TIME / 2, POLLING_TIME].map(|run_time| [("timer", Some((b'R', run_time)))]);
        let activities = classify_samples([&[RUNNABLE], &[RUNNABLE], &halfway, &complete]);
        assert_eq!(activities, [Busy, Busy, Busy, Polling].map(Some));
    }

    #[test]
    fn a_process_with_no_readable_thread_has_no_activity() {
        assert_eq!(classify_samples([&[], &[EXITING]]), [None, None]);
    }
}
