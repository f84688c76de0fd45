//! Generated cases: what they cover, what they expect, and how they shrink.

use std::collections::BTreeSet;

use virtq::wire::RingFormat;
use virtq_emu::guest::malformed::*;
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::{Outcome, Queue, QueueState};

use crate::{FORMATS, RAM, create_generator};

fn create_block_generator() -> Generator {
    create_generator(Template::new(DeviceKind::Block).with_allow_writes(true))
}

/// The valid block request, with `mutations`.
fn create_request(mutations: &[Mutation]) -> Request {
    let buffers = Template::new(DeviceKind::Block).requests().remove(0);
    Request { mutations: mutations.into(), ..Request::new(buffers) }
}

fn create_case(format: RingFormat, steps: Vec<Step>) -> Case {
    let mut case = Case::new(Template::new(DeviceKind::Block), format, 16);
    case.steps = steps;
    case
}

/// Executes `plan` on a device that fills every writable buffer. Returns the region afterwards.
fn run_conforming_device(plan: &Plan) -> Vec<u8> {
    let (memory, mut bytes) = (GuestMemory::new(&[RAM]).unwrap(), vec![FILLER; RAM.1]);
    bytes[..plan.bytes.len()].copy_from_slice(&plan.bytes);
    memory.write(RAM.0, &bytes).unwrap();
    let state = QueueState {
        size: plan.areas.size.get(),
        features: plan.features.bits(),
        descriptor_area: plan.areas.descriptors.get(),
        driver_area: plan.areas.driver.get(),
        device_area: plan.areas.device.get(),
        next_available: plan.start_index,
        next_used: plan.start_index,
        ..QueueState::default()
    };
    let Ok(mut queue) = Queue::restore(memory, &state) else { return bytes };
    for action in &plan.actions {
        match action {
            Action::Write { address, bytes } => queue.memory().write(*address, bytes).unwrap(),
            Action::Kick => drop(queue.serve(usize::MAX, |chain| {
                let len = chain.writer.remaining().min(1 << 16);
                chain.writer.write(&vec![0xee; len as usize]);
                Ok(Outcome::Done)
            })),
            _ => {}
        }
    }
    queue.memory().read(RAM.0, &mut bytes).unwrap();
    bytes
}

#[test]
fn a_conforming_device_passes_generated_and_mutated_cases() {
    let generator = create_block_generator();
    for seed in 0..150 {
        let case = generator.generate(seed);
        for plan in [generator.mutate(&case, seed), case].map(|case| case.build(RAM).unwrap()) {
            let memory = run_conforming_device(&plan);
            assert_eq!(plan.check_writes(&memory), Ok(()), "{plan:?}");
            let completions = plan.read_completions(&memory);
            let served_count =
                completions.iter().filter(|completion| completion.len == 513).count();
            assert!(served_count >= plan.valid_count() || plan.overwrote_ring(&memory), "{plan:?}");
        }
    }
}

#[test]
fn generated_cases_reach_every_rule_of_the_catalogue_and_every_step() {
    let generator = create_block_generator();
    let (mut signatures, mut valid_count) = (BTreeSet::new(), 0);
    for seed in 0..2000 {
        let plan = generator.generate(seed).build(RAM).unwrap();
        valid_count +=
            usize::from(plan.is_queue_valid && plan.valid_count() == plan.expected.len());
        signatures.insert(plan.signature().to_owned());
    }
    let terms: BTreeSet<_> = signatures.iter().flat_map(|text| text.split(' ')).collect();
    let rules = FORMATS.into_iter().flat_map(catalogue).map(|fault| fault.rule.id);
    let steps = ["restart-ring", "set-mem-table", "rewrite:descriptor:len", "start-index"];
    let missing: Vec<_> = rules.chain(steps).filter(|term| !terms.contains(term)).collect();
    assert_eq!(missing, [""; 0]);
    assert!(signatures.len() > 400, "{}", signatures.len());
    assert!((150..400).contains(&valid_count), "{valid_count}");
}

#[test]
fn any_bytes_give_a_case_that_builds_and_draws() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (index, (_, device)) in DeviceKind::BUILT_IN.into_iter().enumerate() {
        let mut generator =
            create_generator(Template::new(device).with_allow_writes(index % 2 == 0));
        generator.max_queue_size = [0, 8, 100, 1024, u16::MAX][index / 2];
        let plan = generator.generate_from_bytes(&[]).build(RAM).unwrap();
        assert_eq!(plan.expected, [Expected::Serve]);
        for len in 0..40 {
            let bytes: Vec<u8> = (0..4 * len).map(|_| rng.u8(..)).collect();
            let case = generator.generate_from_bytes(&bytes);
            let case = (0..len / 4).fold(case, |case, seed| generator.mutate(&case, seed));
            assert!(case.queue_size <= generator.max_queue_size.max(8), "{case:?}");
            assert!(case.build(RAM).unwrap().draw().contains("ring of "), "{case:?}");
        }
    }
}

#[test]
fn only_the_accepted_framings_are_generated() {
    let mut generator = create_generator(Template::new(DeviceKind::Block));
    generator.framings = vec![Framing::Merged];
    for case in (0..100).map(|seed| generator.generate(seed)) {
        assert!(case.requests().all(|request| request.buffers.len() == 2), "{case:?}");
        assert!(case.requests().all(|request| request.layout != Layout::Indirect), "{case:?}");
    }
}

#[test]
fn a_fault_is_placed_and_drawn_across_the_wrap() {
    let unmapped = Mutation::Descriptor { index: 1, edit: Edit::Address(Address::Unmapped) };
    let batch = vec![create_request(&[]), create_request(&[unmapped]), create_request(&[])];
    for (format, start_index, marked) in
        [(FORMATS[0], 0xffff, "[0] head 3  <- at fault"), (FORMATS[1], 15, "[2] id 1  <- at fault")]
    {
        let mut case = create_case(format, vec![Step::Publish(batch.clone())]);
        case.start_index = u16::MAX;
        let plan = case.build(RAM).unwrap();
        assert_eq!(plan.start_index, start_index);
        assert_eq!(plan.expected, [Expected::Serve, Expected::Reject, Expected::Unspecified]);
        assert!(plan.draw().contains(marked), "{}", plan.draw());
        let completions = plan.read_completions(&run_conforming_device(&plan));
        assert_eq!(completions, [Completion { id: 0, len: 513 }]);
    }
}

#[test]
fn steps_become_actions_in_order() {
    let rewrite = Mutation::Descriptor { index: 1, edit: Edit::Len(7) };
    let steps = vec![
        Step::Publish(vec![create_request(&[])]),
        Step::Wait,
        Step::Publish(vec![create_request(&[])]),
        Step::Rewrite { request: 0, mutation: rewrite },
        Step::SetMemTable,
        Step::RestartRing,
    ];
    let plan = create_case(RingFormat::Split, steps).build(RAM).unwrap();
    let publish =
        |index| Action::Write { address: plan.areas.driver.offset(2), bytes: vec![index, 0] };
    let expected = [
        publish(1),
        Action::Kick,
        Action::Wait { completion_count: 1 },
        publish(2),
        Action::Kick,
        Action::Write { address: RAM.0.offset(4 * 16 + 8), bytes: vec![7, 0, 0, 0] },
        Action::SetMemTable,
        Action::RestartRing,
    ];
    assert_eq!(plan.actions, expected);
    assert_eq!(plan.expected, [Expected::Serve, Expected::Unspecified]);
    assert_eq!(
        plan.signature(),
        "split valid-ring restart-ring rewrite:descriptor:len set-mem-table"
    );
}

#[test]
fn a_write_to_any_byte_that_is_not_the_devices_is_found() {
    for format in FORMATS {
        let plan = create_case(format, vec![Step::Publish(vec![create_request(&[])])]);
        let plan = plan.build(RAM).unwrap();
        let mut memory = plan.to_final_bytes();
        memory.resize(plan.bytes.len() + 5000, FILLER);
        let mut is_permitted = |offset: &usize| {
            memory[*offset] ^= 0x33;
            let result =
                plan.check_writes(&memory).map_err(|write| (write.address, write.byte_count));
            memory[*offset] ^= 0x33;
            assert!(result.is_ok() || result == Err((RAM.0.offset(*offset), 1)), "{result:?}");
            result.is_ok()
        };
        let offsets = (0..plan.bytes.len()).chain([plan.bytes.len() + 4999]);
        let ring_len = if format == RingFormat::Split { 6 + 8 * 16 } else { 4 + 16 * 16 };
        assert_eq!(offsets.filter(&mut is_permitted).count(), ring_len + 513);
    }
}

#[test]
fn cases_that_break_one_rule_shrink_to_one_small_case() {
    let generator = create_block_generator();
    let is_failing = |case: &Case| {
        let violation = case.build(RAM).unwrap().violation;
        violation.is_some_and(|violation| violation.rule().id == "split.read-first")
    };
    let failing = (0..).map(|seed| generator.generate(seed)).filter(is_failing);
    for case in failing.take(10).map(|case| case.shrink(is_failing)) {
        let [Step::Publish(batch)] = &case.steps[..] else { panic!("{case:?}") };
        assert!(batch.len() == 1 && batch[0].mutations.len() <= 2, "{case:?}");
        assert!(case.queue_size <= 8, "{case:?}");
        assert_eq!(case.build(RAM).unwrap().signature(), "split split.read-first");
    }
}

#[test]
fn shrinking_keeps_a_rewrite_with_its_request() {
    let rewrite = |request| Step::Rewrite {
        request,
        mutation: Mutation::Descriptor { index: 1, edit: Edit::Len(0) },
    };
    let publish = |count| Step::Publish(vec![create_request(&[]); count]);
    let case = create_case(RingFormat::Split, vec![publish(2), Step::Wait, publish(3), rewrite(2)]);
    let shrunk = case.shrink(|case| matches!(case.steps.last(), Some(Step::Rewrite { .. })));
    assert_eq!((shrunk.steps, shrunk.queue_size), (vec![publish(1), rewrite(0)], 4));
}
