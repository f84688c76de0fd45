//! Each driver's calls, polling, blocking and `async`, at small and large sizes.

mod memory;
mod messages;
mod requests;
mod streams;

use crate::Job;

const MIB: usize = 1 << 20;

pub struct Row {
    pub name: String,
    pub bytes: usize,
    /// Polling, blocking and `async`, where the driver has them.
    pub jobs: Box<dyn Fn() -> [Option<Job>; 3]>,
}

/// One call, with as many bytes as the row has.
type Call<S> = fn(&mut S, &mut [u8]);

/// A row for each size. Each way of calling gets its own driver from `create`.
fn rows_for_sizes<S: 'static>(
    name: &'static str,
    sizes: &'static [usize],
    create: fn(usize) -> S,
    calls: [Option<Call<S>>; 3],
) -> impl Iterator<Item = Row> {
    sizes.iter().map(move |&bytes| {
        let job = move |call: Call<S>| {
            let (mut state, mut data) = (create(bytes), vec![0xff; bytes]);
            Box::new(move || call(&mut state, &mut data)) as Job
        };
        let size = match bytes {
            MIB.. => format!("{} MiB", bytes / MIB),
            _ if bytes.is_multiple_of(1024) => format!("{} KiB", bytes / 1024),
            _ => format!("{bytes} B"),
        };
        let jobs = Box::new(move || calls.map(|call| call.map(job)));
        Row { name: format!("{name}, {size}"), bytes, jobs }
    })
}

pub fn rows() -> Vec<Row> {
    let all = [
        requests::blk(),
        requests::ninep(),
        requests::fs(),
        memory::balloon(),
        requests::gpu(),
        requests::rtc(),
        messages::net(),
        messages::input(),
        streams::console(),
        streams::vsock(),
        streams::rng(),
        streams::sound(),
    ];
    all.into_iter().flatten().collect()
}
