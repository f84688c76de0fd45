//! The rows that time rings alone: the driver side, the device side, and both as a pair.

use virtq::Features;
use virtq_timing::Run;

use crate::devices::{self, VirtioQueue};
use crate::drivers::{self, VirtioDriver, VirtioDrivers};
use crate::row::Row;
use crate::runner::{run_device, run_driver, run_pair};
use crate::work::{Fixed, Mixed, Shape, Work};

type One = Fixed<1>;
type Three = Fixed<3>;

pub fn rows() -> Vec<Row> {
    let (single, batched) = (Work::batches_of(1), Work::batches_of(32));
    let (packed, in_order) = (Features::RING_PACKED, Features::RING_PACKED | Features::IN_ORDER);
    let deep = |work, depth| Work { depth, ..work };
    let reordered = Work { out_of_order: true, ..batched };
    let three_regions = Work { regions: 3, ..batched };
    let touched = Work { touch: true, ..batched };
    vec![
        driver::<One>("driver/split/1x32", 3.0, batched),
        driver::<Three>("driver/split/3x32", 3.0, batched),
        driver::<One>("driver/split/1x1", 2.0, single),
        driver::<Three>("driver/indirect/3x32", 4.0, batched.with(Features::INDIRECT_DESC)),
        driver::<Three>("driver/packed/3x32", 3.5, batched.with(packed)),
        device::<One, false>("device/split/1x32", 16.0, batched),
        device::<Three, false>("device/split/3x32", 16.0, batched),
        device::<One, false>("device/split/1x1", 9.0, single),
        pair::<One, false>("pair/split/1x32", 16.0, deep(batched, 256)),
        pair::<Three, false>("pair/split/3x32", 13.0, deep(batched, 64)),
        pair::<One, false>("pair/split/depth1", 1.25, single),
        pair::<One, false>("pair/packed/1x32", 16.0, deep(batched, 256).with(in_order)),
        pair::<One, false>("pair/packed/1x1", 8.0, deep(single, 256).with(packed)),
        pair::<One, false>("pair/packed/depth1", 2.0, single.with(packed)),
        driver::<Three>("driver/out-of-order/3x32", 1.0, reordered),
        device::<Three, false>("device/out-of-order/3x32", 1.0, reordered),
        driver::<Mixed>("driver/mixed/1-4x32", 1.0, batched),
        device::<Mixed, false>("device/mixed/1-4x32", 1.0, batched),
        device::<Three, true>("device/touched/3x32", 1.0, touched),
        pair::<Three, true>("pair/touched/3x32", 1.0, deep(touched, 64)),
        device::<Three, false>("device/three-regions/3x32", 1.0, three_regions),
        pair::<Three, false>("pair/three-regions/3x32", 1.0, deep(three_regions, 64)),
        largest("driver/size-32768/3x32", batched, |work| {
            run_driver::<Three, _>(work, drivers::Ours::<Three>::new)
        }),
        largest("driver/packed-32768/3x32", batched.with(packed), |work| {
            run_driver::<Three, _>(work, drivers::Ours::<Three>::new)
        }),
        largest("device/size-32768/3x32", batched, |work| {
            run_device::<Three, _>(work, devices::Ours::<false>::new)
        }),
    ]
}

fn driver<S: Shape>(name: &'static str, target: f64, work: Work) -> Row {
    let contestants = move || {
        let mut all = vec![("virtq", run_driver::<S, _>(work, drivers::Ours::<S>::new))];
        // Neither peer has both indirect tables and packed rings.
        if !work.has(Features::INDIRECT_DESC) {
            all.push(("virtio-driver", run_driver::<S, _>(work, VirtioDriver::<S>::new)));
        }
        if !work.has(Features::RING_PACKED) {
            all.push(("virtio-drivers", run_driver::<S, _>(work, VirtioDrivers::<S>::new)));
        }
        all
    };
    Row::new(name, target, contestants)
}

fn device<S: Shape, const TOUCH: bool>(name: &'static str, target: f64, work: Work) -> Row {
    let contestants = move || {
        vec![
            ("virtq", run_device::<S, _>(work, devices::Ours::<TOUCH>::new)),
            ("virtio-queue", run_device::<S, _>(work, VirtioQueue::<TOUCH>::new)),
        ]
    };
    Row::new(name, target, contestants)
}

fn pair<S: Shape, const TOUCH: bool>(name: &'static str, target: f64, work: Work) -> Row {
    let contestants = move || {
        // `virtio-queue` has plain split rings only.
        let split =
            Work { features: work.features - Features::RING_PACKED - Features::IN_ORDER, ..work };
        vec![
            ("virtq", run_pair(work, drivers::Ours::<S>::new, devices::Ours::<TOUCH>::new)),
            (
                "virtio-driver + virtio-queue",
                run_pair(split, VirtioDriver::<S>::new, VirtioQueue::<TOUCH>::new),
            ),
            (
                "virtio-drivers + virtio-queue",
                run_pair(split, VirtioDrivers::<S>::new, VirtioQueue::<TOUCH>::new),
            ),
        ]
    };
    Row::new(name, target, contestants)
}

/// Ours on the largest queue, against itself on the usual one. It may cost twice as much.
fn largest(name: &'static str, work: Work, run: fn(Work) -> Run) -> Row {
    let contestants =
        move || vec![("virtq", run(Work { size: 32768, ..work })), ("virtq at 256", run(work))];
    Row::new(name, 0.5, contestants)
}
