//! Zero-copy block requests, each of which must be returned exactly once.

use virtq::blk::{Completion, Request};
use virtq::queue::{CallError, Tagged};
use virtq::wire::blk::SECTOR_SIZE;
use virtq::{Blk, Buffer, Error, Spin, Wait};
use virtq_emu::BlkDevice;

use super::shadow::{INITIAL, generate_data};
use super::slices::READ_ONLY_SECTORS;
use crate::registers::context::DriverContext;

/// Keeps a run on a conforming device within guest memory.
const MAX_IN_FLIGHT: usize = 24;

pub type TaggedBuffer = Tagged<Buffer, u32>;
pub type Disk = Blk<TaggedBuffer>;

pub struct RequestTracker<'a> {
    context: &'a DriverContext<'a, BlkDevice>,
    /// The tags of submitted requests.
    in_flight: Vec<u32>,
    /// The tags of failed calls whose requests the queue kept. Only a reset may return them.
    abandoned: Vec<u32>,
    last_tag: u32,
}

impl<'a> RequestTracker<'a> {
    pub fn new(context: &'a DriverContext<'a, BlkDevice>) -> Self {
        Self { context, in_flight: Vec::new(), abandoned: Vec::new(), last_tag: 0 }
    }

    pub fn submit(&mut self, disk: &mut Disk, selector: u8) {
        let Some(request) = self.build_read(disk, selector) else { return };
        match disk.submit(request).map_err(Error::from) {
            Ok(()) => self.in_flight.push(self.last_tag),
            Err(Error::QueueFull) => {}
            result => _ = self.context.check(result),
        }
    }

    pub fn reap(&mut self, disk: &mut Disk, limit: usize) {
        let context = self.context;
        let take_completion = |completion: Completion<TaggedBuffer>| {
            remove_tag(&mut self.in_flight, &completion.request);
            check_completion(&completion, context);
        };
        context.check(match limit {
            1 => disk.pop().map(|completion| completion.into_iter().for_each(take_completion)),
            _ => disk.reap(limit, take_completion).map(drop),
        });
    }

    /// Makes a call that may time out, so that its completion arrives late.
    pub fn call(&mut self, disk: &mut Disk, selector: u8) {
        let Some(request) = self.build_read(disk, selector) else { return };
        let mut polls = 0..selector >> 6;
        match disk.call(request, Spin.until(|| polls.next().is_none())) {
            Ok(completion) => {
                let tag = completion.request.payload.tag;
                assert_eq!(tag, self.last_tag, "a call returned another call's request");
                check_completion(&completion, self.context);
            }
            Err(CallError { request, error }) => {
                self.abandoned.extend(request.is_none().then_some(self.last_tag));
                self.context.check(if error == Error::TimedOut { Ok(()) } else { Err(error) });
            }
        }
    }

    pub fn close(self, disk: Disk) {
        let Self { context, mut in_flight, mut abandoned, .. } = self;
        context.check(disk.close(|request| {
            let is_abandoned = abandoned.contains(&request.payload.tag);
            remove_tag(if is_abandoned { &mut abandoned } else { &mut in_flight }, &request);
        }));
        assert!(in_flight.is_empty(), "a reset did not return requests {in_flight:?}");
    }

    /// Returns a read of one or two sectors, which the driver may have to divide.
    fn build_read(&mut self, disk: &Disk, selector: u8) -> Option<Request<TaggedBuffer>> {
        if self.in_flight.len() == MAX_IN_FLIGHT {
            return None;
        }
        self.last_tag += 1;
        let len = (1 + usize::from(selector & 1)) * SECTOR_SIZE;
        let sector = usize::from(selector >> 1) % (READ_ONLY_SECTORS - 1);
        let inner = Buffer::new(disk.device().platform(), len).ok()?;
        Some(Request::read(sector as u64, Tagged { inner, tag: self.last_tag }))
    }
}

fn remove_tag(tags: &mut Vec<u32>, request: &Request<TaggedBuffer>) {
    let index = tags.iter().position(|&tag| tag == request.payload.tag);
    tags.swap_remove(index.expect("a request was returned twice, or to the wrong caller"));
}

fn check_completion(
    Completion { request, result }: &Completion<TaggedBuffer>,
    context: &DriverContext<'_, BlkDevice>,
) {
    if context.check(*result).is_some() {
        let (start, data) = (request.sector.0 as usize, &*request.payload.inner);
        let expected = generate_data(start..start + data.len() / SECTOR_SIZE, INITIAL);
        context.expect(data == expected, "a zero-copy read returned the wrong data");
    }
}
