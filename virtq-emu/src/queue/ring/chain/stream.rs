//! Byte streams over the segments of a chain.

use std::fs::File;
use std::marker::PhantomData;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::{fmt, io};

use virtq::mem::{AtomicAccess, MemoryAccess};
use virtq::wire::{ByteOrder, Wire};

cfg_select! {
    all(target_os = "linux", target_pointer_width = "64") => {
        use libc::pwrite;

        /// The C library's wrapper is a cancellation point, which costs two atomic operations a call.
        unsafe fn pread(file: i32, buffer: *mut libc::c_void, len: usize, offset: i64) -> isize {
            // SAFETY: the caller guarantees that `buffer` has `len` writable bytes.
            unsafe { libc::syscall(libc::SYS_pread64, i64::from(file), buffer, len, offset) as isize }
        }
    }
    target_env = "gnu" => {
        use libc::{pread64 as pread, pwrite64 as pwrite};
    }
    _ => {
        use libc::{pread, pwrite};
    }
}

/// A buffer, or the part of one that lies in one region.
#[derive(Clone, Copy)]
pub(in crate::queue::ring) struct Segment {
    /// The start of `len` bytes of guest memory.
    pub(in crate::queue::ring) host: NonNull<u8>,
    pub(in crate::queue::ring) len: u32,
    /// The index of its descriptor.
    pub(in crate::queue::ring) index: u16,
}

// SAFETY: a segment moves with the queue that keeps its memory alive.
unsafe impl Send for Segment {}

impl Segment {
    pub(in crate::queue::ring) const EMPTY: Self =
        Self { host: NonNull::dangling(), len: 0, index: 0 };

    #[cold]
    pub(in crate::queue::ring) fn collect_indices(segments: &[Self]) -> Vec<u16> {
        segments.iter().map(|segment| segment.index).collect()
    }
}

/// A position in `segments`. `remaining` keeps it out of the other direction's segments.
pub(super) struct StreamCursor<'a, D> {
    pub(super) segments: &'a [Segment],
    pub(super) segment_index: usize,
    pub(super) offset: usize,
    pub(super) remaining: u64,
    pub(super) order: ByteOrder,
    pub(super) access: PhantomData<fn() -> D>,
}

impl<'a, D> StreamCursor<'a, D> {
    #[inline(always)]
    pub(super) fn new(
        segments: &'a [Segment],
        segment_index: usize,
        remaining: u64,
        order: ByteOrder,
    ) -> Self {
        Self { segments, segment_index, offset: 0, remaining, order, access: PhantomData }
    }

    /// Advances by up to `len` bytes, and returns how many. `step` receives each contiguous chunk
    /// and the byte count so far, and returns how much of the chunk it used; 0 ends the loop.
    #[inline(always)]
    fn try_advance<E>(
        &mut self,
        len: u64,
        mut step: impl FnMut(NonNull<[u8]>, u64) -> Result<usize, E>,
    ) -> Result<u64, E> {
        let len = len.min(self.remaining);
        let mut byte_count = 0;
        while byte_count < len
            && let Some(segment) = self.segments.get(self.segment_index)
        {
            let chunk = u64::from(segment.len - self.offset as u32).min(len - byte_count) as usize;
            let mut used = 0;
            if chunk != 0 {
                // SAFETY: the offset is within the segment.
                let start = unsafe { segment.host.add(self.offset) };
                used = step(NonNull::slice_from_raw_parts(start, chunk), byte_count)?.min(chunk);
                if used == 0 {
                    break;
                }
            }
            self.consume_bytes(segment, used);
            byte_count += used as u64;
        }
        Ok(byte_count)
    }

    /// Moves past `len` bytes of `segment`, which is the current one.
    #[inline(always)]
    fn consume_bytes(&mut self, segment: &Segment, len: usize) {
        self.offset += len;
        self.remaining -= len as u64;
        if self.offset == segment.len as usize {
            (self.segment_index, self.offset) = (self.segment_index + 1, 0);
        }
    }

    #[inline(always)]
    fn advance(&mut self, len: u64, mut step: impl FnMut(NonNull<[u8]>, usize)) -> u64 {
        // Most transfers lie in one segment. Their length is then the caller's, often a constant,
        // so the copy needs no call.
        if (1..=self.remaining).contains(&len)
            && let Some(segment) = self.segments.get(self.segment_index)
            && len <= u64::from(segment.len - self.offset as u32)
        {
            // SAFETY: the offset is within the segment.
            let start = unsafe { segment.host.add(self.offset) };
            step(NonNull::slice_from_raw_parts(start, len as usize), 0);
            self.consume_bytes(segment, len as usize);
            return len;
        }
        let Ok(byte_count) = self.try_advance::<!>(len, |chunk, byte_count| {
            step(chunk, byte_count as usize);
            Ok(chunk.len())
        });
        byte_count
    }

    /// Advances with a system call that takes a chunk and a file offset.
    fn advance_with_file(
        &mut self,
        offset: u64,
        len: u64,
        call: impl Fn(NonNull<[u8]>, i64) -> isize,
    ) -> io::Result<u64> {
        self.try_advance(len, |chunk, byte_count| {
            let position = offset.checked_add(byte_count).and_then(|sum| i64::try_from(sum).ok());
            let position = position.ok_or(io::ErrorKind::InvalidInput)?;
            loop {
                match usize::try_from(call(chunk, position)).map_err(|_| io::Error::last_os_error())
                {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    outcome => return outcome,
                }
            }
        })
    }
}

/// The readable bytes of a [`Chain`](super::Chain). Each is read from guest memory at most once.
pub struct Reader<'a, D = AtomicAccess>(pub(super) StreamCursor<'a, D>);

impl<D: MemoryAccess> Reader<'_, D> {
    /// Fills as much of `bytes` as it can, and returns the byte count.
    #[inline]
    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        self.0.advance(bytes.len() as u64, |chunk, byte_count| {
            // SAFETY: the chunk is in live guest memory, which the driver has made available.
            unsafe { D::read_bytes(chunk.cast(), &mut bytes[byte_count..byte_count + chunk.len()]) }
        }) as usize
    }

    /// Reads a value in the device's byte order, or nothing if too few bytes remain.
    #[inline]
    pub fn read_value<T: Wire>(&mut self) -> Option<T> {
        if self.remaining() < size_of::<T>() as u64 {
            return None;
        }
        let mut value = T::new_zeroed();
        self.read(value.as_mut_bytes());
        Some(self.0.order.convert(value))
    }

    /// Writes up to `len` bytes directly to `file` at `offset`, and returns how many.
    pub fn copy_to_file(&mut self, file: &File, offset: u64, len: u64) -> io::Result<u64> {
        self.0.advance_with_file(offset, len, |chunk, position| {
            // SAFETY: the chunk is in live guest memory, and the kernel only reads it.
            unsafe { pwrite(file.as_raw_fd(), chunk.as_ptr().cast(), chunk.len(), position) }
        })
    }
}

/// The writable bytes of a [`Chain`](super::Chain). It fills them from the start with no gaps, so the used
/// length is exact.
pub struct Writer<'a, D = AtomicAccess>(pub(super) StreamCursor<'a, D>);

impl<D: MemoryAccess> Writer<'_, D> {
    /// Writes as much of `bytes` as fits, and returns the byte count.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.0.advance(bytes.len() as u64, |chunk, byte_count| {
            // SAFETY: the chunk is in live guest memory, which the driver has made available.
            unsafe { D::write_bytes(chunk.cast(), &bytes[byte_count..byte_count + chunk.len()]) }
        }) as usize
    }

    /// Writes a value in the device's byte order, or nothing if it does not fit.
    #[inline]
    #[must_use = "nothing was written if this is `None`"]
    pub fn write_value<T: Wire>(&mut self, value: T) -> Option<()> {
        (self.remaining() >= size_of::<T>() as u64).then(|| {
            self.write(self.0.order.convert(value).as_bytes());
        })
    }

    /// Writes up to `len` zeroes.
    pub fn write_zeroes(&mut self, len: u64) {
        static ZEROES: [u8; 4096] = [0; 4096];
        let end = self.remaining().saturating_sub(len);
        while self.write(&ZEROES[..(self.remaining() - end).min(4096) as usize]) != 0 {}
    }

    /// Writes up to `len` bytes directly from `file` at `offset`, and returns how many. Fewer means
    /// that the file or the chain ended.
    pub fn copy_from_file(&mut self, file: &File, offset: u64, len: u64) -> io::Result<u64> {
        self.0.advance_with_file(offset, len, |chunk, position| {
            // SAFETY: the chunk is in live guest memory, which the driver has made available.
            unsafe { pread(file.as_raw_fd(), chunk.as_ptr().cast(), chunk.len(), position) }
        })
    }
}

macro_rules! stream {
    ($($name:ident),+) => {$(
        impl<D> $name<'_, D> {
            /// The number of bytes left.
            #[inline(always)]
            pub fn remaining(&self) -> u64 {
                self.0.remaining
            }
        }

        impl<D> fmt::Debug for $name<'_, D> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} bytes left)", stringify!($name), self.remaining())
            }
        }
    )+};
}

stream!(Reader, Writer);
