//! A stream's calls on slices, which copy through its periods.

use super::stream::Stream;
use crate::drivers::support::copy;
use crate::wire::snd::Direction;
use crate::{Buffer, Error, SoundError, Wait, wait};

impl Stream {
    /// Copies up to a period of `frames`, and returns the number of bytes. `None` means that every period is
    /// queued. A period is sent once it is full, so `frames` may have any length.
    ///
    /// An error may be that of an earlier period. None of `frames` has then been taken.
    #[inline]
    pub fn try_write(&mut self, frames: &[u8]) -> Result<Option<usize>, Error> {
        self.check_direction(Direction::Output)?;
        if frames.is_empty() {
            return Ok(Some(0));
        }
        if self.partial.is_none() {
            let done = if self.ring.is_full() { self.try_next_period() } else { self.pop() }?;
            match done {
                Some(done) => {
                    self.partial = Some(done.buffer);
                    done.result?;
                }
                None if self.ring.is_full() => return Ok(None),
                None => {}
            }
        }
        let mut buffer = self.take_whole_buffer()?;
        let len = copy(buffer.get_mut(self.offset..).unwrap_or_default(), frames);
        if self.offset + len < buffer.len() {
            (self.partial, self.offset) = (Some(buffer), self.offset + len);
        } else {
            self.send(buffer)?;
        }
        Ok(Some(len))
    }

    /// Waits until it can take at least one byte of `frames`, and returns how many it took.
    pub fn write(&mut self, frames: &[u8], wait: impl Wait) -> Result<usize, Error> {
        self.block_on(wait, |stream| stream.try_write(frames))
    }

    /// As [`write`](Self::write), on any executor.
    pub async fn write_async(&mut self, frames: &[u8]) -> Result<usize, Error> {
        self.await_on(|stream| stream.try_write(frames)).await
    }

    /// Writes all of `frames`. It returns while the last periods are still queued, so consecutive calls play with
    /// no gap. Call [`drain`](Self::drain) after the last.
    #[doc(alias = "pcm_xfer")]
    pub fn write_all(&mut self, mut frames: &[u8], mut wait: impl Wait) -> Result<(), Error> {
        loop {
            let len = self.write(frames, &mut wait)?;
            let Some(rest @ [_, ..]) = frames.get(len..) else { return Ok(()) };
            frames = rest;
            wait::check_deadline(&mut wait)?;
        }
    }

    /// As [`write_all`](Self::write_all), on any executor.
    pub async fn write_all_async(&mut self, mut frames: &[u8]) -> Result<(), Error> {
        loop {
            let len = self.write_async(frames).await?;
            let Some(rest @ [_, ..]) = frames.get(len..) else { return Ok(()) };
            frames = rest;
            wait::yield_now().await;
        }
    }

    /// As [`drain`](Self::drain), without waiting. After `None`, call it again.
    pub fn try_drain(&mut self) -> Result<Option<()>, Error> {
        self.check_direction(Direction::Output)?;
        if let Some(mut buffer) = self.partial.take_if(|_| self.offset != 0) {
            buffer.set_len(self.offset)?;
            self.send(buffer)?;
        }
        while self.ring.len != 0 {
            let Some(done) = self.try_next_period()? else { return Ok(None) };
            done.result?;
        }
        Ok(Some(()))
    }

    /// Sends a partly written period, waits until every period has been played, and frees their buffers. The
    /// stream keeps running. It fails with [`SoundError::PeriodLength`] if the data ends inside a frame.
    pub fn drain(&mut self, wait: impl Wait) -> Result<(), Error> {
        self.block_on(wait, Self::try_drain)
    }

    /// As [`drain`](Self::drain), on any executor.
    pub async fn drain_async(&mut self) -> Result<(), Error> {
        self.await_on(Self::try_drain).await
    }

    /// Copies up to a period of captured bytes to `frames`, and returns their number. `None` means that there
    /// are none yet. From the first call on, the stream keeps every period queued.
    pub fn try_read(&mut self, frames: &mut [u8]) -> Result<Option<usize>, Error> {
        self.check_direction(Direction::Input)?;
        if frames.is_empty() {
            return Ok(Some(0));
        }
        // The device chooses how many periods are empty, so the loop needs a bound.
        for remaining in (0..=self.params.period_count + 1).rev() {
            if let Some(unread @ [_, ..]) =
                self.partial.as_ref().and_then(|buffer| buffer.get(self.offset..))
            {
                let len = copy(frames, unread);
                self.offset += len;
                if len == unread.len() {
                    // An error recurs in the next call.
                    let _ = self.post_buffers();
                }
                return Ok(Some(len));
            }
            self.post_buffers()?;
            if remaining == 0 {
                break;
            }
            let Some(done) = self.try_next_period()? else { break };
            (self.partial, self.offset) = (Some(done.buffer), 0);
            done.result?;
        }
        Ok(None)
    }

    /// Waits for at least one captured byte, and returns how many it stored in `frames`.
    pub fn read(&mut self, frames: &mut [u8], wait: impl Wait) -> Result<usize, Error> {
        self.block_on(wait, |stream| stream.try_read(frames))
    }

    /// As [`read`](Self::read), on any executor.
    pub async fn read_async(&mut self, frames: &mut [u8]) -> Result<usize, Error> {
        self.await_on(|stream| stream.try_read(frames)).await
    }

    /// Fills all of `frames`.
    pub fn read_exact(&mut self, mut frames: &mut [u8], mut wait: impl Wait) -> Result<(), Error> {
        loop {
            let len = self.read(frames, &mut wait)?;
            let Some(rest @ [_, ..]) = frames.get_mut(len..) else { return Ok(()) };
            frames = rest;
            wait::check_deadline(&mut wait)?;
        }
    }

    /// As [`read_exact`](Self::read_exact), on any executor.
    pub async fn read_exact_async(&mut self, mut frames: &mut [u8]) -> Result<(), Error> {
        loop {
            let len = self.read_async(frames).await?;
            let Some(rest @ [_, ..]) = frames.get_mut(len..) else { return Ok(()) };
            frames = rest;
            wait::yield_now().await;
        }
    }

    #[inline(always)]
    fn check_direction(&self, expected: Direction) -> Result<(), SoundError> {
        (self.ring.direction == expected).ok_or(SoundError::WrongDirection)
    }

    /// Takes the partial period's buffer, or allocates one, with the length of a whole period.
    #[inline(always)]
    fn take_whole_buffer(&mut self) -> Result<Buffer, Error> {
        let len = self.params.period_len as usize;
        let reused =
            self.partial.take().and_then(|mut buffer| buffer.set_len(len).ok().map(|()| buffer));
        reused.map_or_else(|| Buffer::new(self.device().platform(), len), Ok)
    }

    /// Submits the partial period and kicks. After an error it is still the partial period.
    #[inline(always)]
    fn send(&mut self, buffer: Buffer) -> Result<(), Error> {
        if let Err(rejected) = self.submit(buffer) {
            self.partial = Some(rejected.request);
            return Err(rejected.error);
        }
        self.offset = 0;
        self.kick();
        Ok(())
    }

    /// Queues capture buffers up to the period count, starting with one that has been read.
    fn post_buffers(&mut self) -> Result<(), Error> {
        while !self.ring.is_full() {
            let buffer = self.take_whole_buffer()?;
            self.submit(buffer)?;
        }
        self.kick();
        Ok(())
    }
}
