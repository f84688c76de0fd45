//! An in-process block device with planted bugs. Each is found, shrunk, saved and replayed.

use std::sync::{Arc, RwLock};
use std::time::Duration;

use virtq_emu::guest::malformed::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    None,
    /// It indexes the table with a `next` that it has not checked.
    Panic,
    /// It does not limit a chain's length.
    EndlessLoop,
    /// It writes the status at `address + len - 1`, although `len` may be 0.
    OutOfBoundsWrite,
    /// It never completes a request.
    Idle,
}

/// A device for direct chains in a split ring. It only writes each request's status.
struct Device {
    bug: Bug,
    /// The endless loop blocks on this lock, which the test holds, so that it uses no CPU and ends
    /// with the test.
    test_lock: Arc<RwLock<()>>,
}

impl Device {
    fn serve_queue(&self, memory: &GuestMemoryMmap, plan: &Plan) -> Option<()> {
        let (areas, size) = (plan.areas, plan.areas.size.get());
        if !plan.is_queue_valid || self.bug == Bug::Idle {
            return None;
        }
        let locate =
            |area: virtq::wire::DeviceAddress, offset| GuestAddress(area.offset(offset).get());
        let read_u16 = |address| memory.read_obj(address).ok().map(u16::from_le);
        let mut table = vec![[0; 16]; size.into()];
        memory.read_slice(table.as_flattened_mut(), locate(areas.descriptors, 0)).ok()?;
        let count = read_u16(locate(areas.driver, 2))?.wrapping_sub(plan.start_index);
        for index in (0..count.min(size)).map(|offset| plan.start_index.wrapping_add(offset)) {
            let entry = usize::from(index % size);
            let head = read_u16(locate(areas.driver, 4 + 2 * entry)).filter(|&head| head < size)?;
            self.write_status(memory, &table, head)?;
            let used = u64::from(head) | 1 << 32;
            memory.write_obj(used.to_le(), locate(areas.device, 4 + 8 * entry)).ok()?;
            memory.write_obj(index.wrapping_add(1).to_le(), locate(areas.device, 2)).ok()?;
        }
        Some(())
    }

    fn write_status(&self, memory: &GuestMemoryMmap, table: &[[u8; 16]], head: u16) -> Option<()> {
        let mut index = usize::from(head);
        for _ in 0..table.len() {
            let bytes = if self.bug == Bug::Panic { &table[index] } else { table.get(index)? };
            let (address, len) = (u128::from_le_bytes(*bytes) as u64, &bytes[8..12]);
            let len = u64::from(u32::from_le_bytes(len.try_into().ok()?));
            let (has_next, is_writable) = (bytes[12] & 1 != 0, bytes[12] & 2 != 0);
            if !has_next {
                let has_space = len != 0 || self.bug == Bug::OutOfBoundsWrite;
                let status = GuestAddress(address.checked_add(len)?.checked_sub(1)?);
                return (is_writable && has_space).then(|| memory.write_obj(0_u8, status).ok())?;
            }
            index = u16::from_le_bytes([bytes[14], bytes[15]]).into();
        }
        // A chain that is longer than the table is a loop.
        if self.bug == Bug::EndlessLoop && index < table.len() {
            drop(self.test_lock.read());
        }
        None
    }
}

/// Runs a campaign on a device with `bug`. Returns the finding's case and the error of its replay.
fn find_and_replay(bug: Bug) -> Option<(Case, String)> {
    let test_lock = Arc::new(RwLock::new(()));
    let _guard = test_lock.write();
    let device = Device { bug, test_lock: Arc::clone(&test_lock) };
    let timeout = Duration::from_secs(if bug == Bug::EndlessLoop { 2 } else { 60 });
    let runner = DeviceRunner::new(move |memory, plan| _ = device.serve_queue(memory, plan));
    let runner = runner.with_timeout(timeout);
    let mut generator = Generator::new(Template::new(DeviceKind::Block));
    generator.features -= virtq::wire::Features::INDIRECT_DESC;

    let finding = runner.run(&generator, 0..if bug == Bug::None { 200 } else { 2000 }).err()?;
    assert!(finding.to_string().contains("split ring of "), "{finding}");
    let file = tempfile::NamedTempFile::new().unwrap();
    finding.case.save(&file).unwrap();
    let case = Case::load(&file).unwrap();
    let message = runner.replay(&case).unwrap_err().to_string();
    assert_eq!((&case, &message), (&finding.case, &finding.failure.to_string()));
    Some((case, message))
}

/// Checks that `case` is one request with one mutation, in the smallest queue, and returns the mutation.
fn get_only_mutation(case: &Case) -> Mutation {
    let [Step::Publish(batch)] = &case.steps[..] else { panic!("{case:?}") };
    let [request] = &batch[..] else { panic!("{case:?}") };
    let [mutation] = request.mutations[..] else { panic!("{case:?}") };
    assert!(case.queue_size <= 4 && case.start_index == 0, "{case:?}");
    mutation
}

#[test]
fn the_device_passes_without_a_bug() {
    assert_eq!(find_and_replay(Bug::None), None);
}

#[test]
fn a_panic_is_found() {
    let (case, message) = find_and_replay(Bug::Panic).unwrap();
    assert!(message.starts_with("the device panicked: index out of bounds"), "{message}");
    assert!(matches!(
        get_only_mutation(&case),
        Mutation::Descriptor { edit: Edit::LinkOutOfRange(_) | Edit::Toggle(Flag::Next), .. }
    ));
}

#[test]
fn an_endless_loop_is_found() {
    let (case, message) = find_and_replay(Bug::EndlessLoop).unwrap();
    assert_eq!(message, "the device did not return within 2s");
    assert!(matches!(get_only_mutation(&case), Mutation::Descriptor { edit: Edit::LinkTo(_), .. }));
}

#[test]
fn an_out_of_bounds_write_is_found() {
    let (case, message) = find_and_replay(Bug::OutOfBoundsWrite).unwrap();
    assert!(message.starts_with("the device wrote 1 byte(s) outside"), "{message}");
    assert!(matches!(
        get_only_mutation(&case),
        Mutation::Append { len: 0, .. } | Mutation::Descriptor { edit: Edit::Len(0), .. }
    ));
}

#[test]
fn a_device_that_serves_nothing_does_not_pass() {
    let (_, message) = find_and_replay(Bug::Idle).unwrap();
    assert_eq!(message, "the ring is valid and has the ids [0], but the device completed []");
}
