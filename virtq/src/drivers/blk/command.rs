//! A zero-copy request as it lies in the ring.

use core::hint::cold_path;

use super::limits::Limits;
use super::protocol::{HEADER_LEN, add_headers, data_direction, get_access};
use super::request::{Operation, Request};
use super::subrequest::SubRequest;
use crate::device::Device;
use crate::queue::{self, Access, Chain, Payload};
use crate::wire::blk::{self, SECTOR_SIZE};
use crate::{Error, Platform, RequestError, SubmitError};

#[derive(Debug)]
pub(super) struct Command<P> {
    pub(super) request: Request<P>,
    /// The sectors that the whole request covers.
    sectors: u32,
    /// The part that the device has now, unless it is a read or a write that goes whole.
    part: Option<SubRequest>,
}

impl<P: Payload> Command<P> {
    /// The command for a valid read or write within the disk's limits. Any other request is returned.
    #[inline(always)]
    pub(super) fn whole(mut request: Request<P>, limits: &Limits) -> Result<Self, Request<P>> {
        let (bytes, span_count) = measure(&mut request.payload);
        let is_whole = matches!(request.operation, Operation::Read | Operation::Write)
            && bytes <= limits.data.max_segment_len.into()
            && span_count <= limits.data.max_segments as usize
            && limits.check(request.operation, request.sector, bytes).is_ok();
        if is_whole { Ok(Self::from_request(request, bytes)) } else { Err(request) }
    }

    /// Checks any request against the disk, and returns its first command. That includes whether a later
    /// part would be rejected, so that nothing is sent if so.
    #[inline(never)]
    pub(super) fn new(
        request: Request<P>,
        limits: &Limits,
        device: &Device,
    ) -> Result<Self, SubmitError<Request<P>>> {
        let mut request = match Self::whole(request, limits) {
            Ok(command) => return Ok(command),
            Err(request) => request,
        };
        let bytes = match request.operation {
            Operation::Discard { sectors } | Operation::WriteZeroes { sectors } => {
                u64::from(sectors) * SECTOR_SIZE as u64
            }
            Operation::Flush => 0,
            Operation::GetId => measure(&mut request.payload).0.min(blk::ID_BYTES as u64),
            Operation::Read | Operation::Write => measure(&mut request.payload).0,
        };
        let mut command = Self::from_request(request, bytes);
        match command.divide(bytes, limits, device) {
            Ok(()) => Ok(command),
            Err(error) => Err(SubmitError { request: command.request, error }),
        }
    }

    #[inline(always)]
    fn from_request(request: Request<P>, bytes: u64) -> Self {
        Self { request, sectors: (bytes / SECTOR_SIZE as u64) as u32, part: None }
    }

    fn divide(&mut self, bytes: u64, limits: &Limits, device: &Device) -> Result<(), Error> {
        limits.check(self.request.operation, self.request.sector, bytes)?;
        u32::try_from(bytes / SECTOR_SIZE as u64).or(Err(RequestError::TooLong))?;
        let empty = Some(SubRequest::new(self.request.operation, limits));
        if self.request.payload.spans(1).next().is_some()
            && matches!(self.request.operation, Operation::Read | Operation::Write)
        {
            let profile = device.platform().profile();
            if !self.request.payload.spans(0).all(|span| span.is_usable_with(profile)) {
                return Err(RequestError::PlatformMismatch.into());
            }
            self.part = empty;
            while self.next_part(limits)? {}
        }
        self.part = empty;
        self.next_part(limits).map(drop)
    }

    /// Whether the device has only part of the request.
    #[inline(always)]
    pub(super) fn has_next_part(&self) -> bool {
        self.part.is_some_and(|part| part.offset + part.sectors < self.sectors)
    }

    /// Moves on to the next part, and returns whether there is one.
    pub(super) fn next_part(&mut self, limits: &Limits) -> Result<bool, Error> {
        let Some(part) = self.part.filter(|_| self.has_next_part()) else { return Ok(false) };
        self.part = Some(part.next(
            self.request.operation,
            &mut self.request.payload,
            self.sectors,
            limits,
        )?);
        Ok(true)
    }
}

/// The bytes in a payload, and its number of spans that are not empty.
#[inline(always)]
fn measure(payload: &mut impl Payload) -> (u64, usize) {
    payload.spans(0).fold((0, 0), |(bytes, count), span| {
        (bytes + span.len() as u64, count + usize::from(!span.is_empty()))
    })
}

impl<P: Payload> queue::Request for Command<P> {
    const HEADER_LEN: usize = HEADER_LEN;

    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        let Request { operation, sector, ref mut payload } = self.request;
        let direction = data_direction(operation);
        let Some(part) = self.part else {
            let is_write = matches!(operation, Operation::Write);
            add_headers(
                chain,
                if is_write { Operation::Write } else { Operation::Read },
                sector.0,
                0,
            );
            let spans = payload.spans(0);
            // An only span is not empty, which makes the chain's length a constant.
            let is_single = spans.size_hint() == (1, Some(1));
            for span in spans {
                if is_single || !span.is_empty() {
                    chain.push(span, direction);
                }
            }
            return chain.status();
        };
        cold_path();
        if part.max_segment_len != 0 {
            add_headers(chain, operation, sector.0.wrapping_add(part.offset.into()), part.sectors);
            for span in part.segments(operation, payload.spans(part.start.spans as usize)) {
                chain.push(span, direction);
            }
            chain.status();
        }
    }

    #[inline(always)]
    fn access(&self) -> Access {
        get_access(self.request.operation, self.request.sector.0, self.sectors)
    }
}
