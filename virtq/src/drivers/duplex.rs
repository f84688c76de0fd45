//! What the two-way byte streams share: whole-slice calls, `embedded-io` adapters, and draining.

use crate::device::Device;
use crate::{Error, Wait, wait};

/// Polls until `remaining` returns 0, for a `Drop`. It returns `false` if the device fails, or if
/// `remaining` does not decrease within [`max_polls`](crate::Transport::max_polls) polls.
pub(super) fn drain(device: &Device, mut remaining: impl FnMut() -> u64) -> bool {
    let (mut minimum, mut poll_count) = (u64::MAX, 0);
    while let current @ 1.. = remaining() {
        (minimum, poll_count) =
            if current < minimum { (current, 1) } else { (minimum, poll_count + 1) };
        // Reading the status register also paces the loop.
        if poll_count >= device.max_polls() || device.check().is_err() {
            return false;
        }
        device.idle();
    }
    true
}

/// Calls `transfer` with the offset reached, until it has moved `len` bytes or moves none, and returns
/// whether it moved them all. The deadline is checked between calls.
pub(super) fn transfer_all<W: Wait>(
    len: usize,
    wait: &mut W,
    mut transfer: impl FnMut(usize, &mut W) -> Result<usize, Error>,
) -> Result<bool, Error> {
    let mut offset = 0;
    while offset < len {
        if offset != 0 {
            wait::check_deadline(wait)?;
        }
        let count @ 1.. = transfer(offset, wait)? else { break };
        offset += count;
    }
    Ok(offset == len)
}

/// Implements the shared calls for a `$stream` with an `input` and an `output`. Each half has
/// `is_ready`, and the blocking and `async` forms of `read`, or of `write` and `flush`.
macro_rules! duplex {
    ($stream:ident) => {
        impl Output {
            /// Writes all of `data`, and flushes. After a timeout, any prefix may have been sent.
            pub fn write_all(&mut self, data: &[u8], mut wait: impl Wait) -> Result<(), Error> {
                self.submit_all(data, &mut wait).and_then(|()| self.flush(wait))
            }

            /// As [`write_all`](Self::write_all), on any executor. It yields between batches.
            pub async fn write_all_async(&mut self, data: &[u8]) -> Result<(), Error> {
                self.submit_all_async(data).await?;
                self.flush_async().await
            }

            fn submit_all(&mut self, data: &[u8], wait: &mut impl Wait) -> Result<(), Error> {
                let write = |offset, wait: &mut _| self.write(&data[offset..], wait);
                duplex::transfer_all(data.len(), wait, write).map(drop)
            }

            async fn submit_all_async(&mut self, mut data: &[u8]) -> Result<(), Error> {
                while let rest @ [_, ..] = &data[self.write_async(data).await?..] {
                    data = rest;
                    $crate::wait::yield_now().await;
                }
                Ok(())
            }
        }

        duplex!(@as_mut Input, Input; Output, Output; $stream, Input, input; $stream, Output, output);
        #[cfg(feature = "embedded-io")]
        duplex!(@blocking $stream, $stream; &mut $stream, &mut $stream; Input, Output; &mut Input, &mut Output);
        #[cfg(feature = "embedded-io-async")]
        duplex!(@async $stream, $stream; Input, Output);
        #[cfg(feature = "embedded-io-async")]
        duplex!(@errors $stream, Input, Output);
    };
    (@as_mut $($owner:ty, $half:ty $(, $field:ident)?);+) => {$(
        impl AsMut<$half> for $owner {
            fn as_mut(&mut self) -> &mut $half {
                &mut (*self)$(.$field)?
            }
        }
    )+};
    (@errors $($type:ty),+) => {$(
        impl embedded_io::ErrorType for $type {
            type Error = Error;
        }
    )+};
    (@blocking $($reader:ty, $writer:ty);+) => {$(
        impl<W: Wait> embedded_io::Read for $crate::Blocking<$reader, W> {
            fn read(&mut self, data: &mut [u8]) -> Result<usize, Error> {
                Input::read(self.0.as_mut(), data, &mut self.1)
            }

            fn read_exact(&mut self, data: &mut [u8]) -> duplex::ReadExactResult {
                let is_full = duplex::transfer_all(data.len(), &mut self.1, |offset, wait| {
                    Input::read(self.0.as_mut(), &mut data[offset..], wait)
                })?;
                is_full.ok_or(embedded_io::ReadExactError::UnexpectedEof)
            }
        }

        impl<W: Wait> embedded_io::ReadReady for $crate::Blocking<$reader, W> {
            fn read_ready(&mut self) -> Result<bool, Error> {
                Input::is_ready(self.0.as_mut())
            }
        }

        impl<W: Wait> embedded_io::Write for $crate::Blocking<$writer, W> {
            fn write(&mut self, data: &[u8]) -> Result<usize, Error> {
                Output::write(self.0.as_mut(), data, &mut self.1)
            }

            fn write_all(&mut self, data: &[u8]) -> Result<(), Error> {
                Output::submit_all(self.0.as_mut(), data, &mut self.1)
            }

            fn flush(&mut self) -> Result<(), Error> {
                Output::flush(self.0.as_mut(), &mut self.1)
            }
        }

        impl<W: Wait> embedded_io::WriteReady for $crate::Blocking<$writer, W> {
            fn write_ready(&mut self) -> Result<bool, Error> {
                Output::is_ready(self.0.as_mut())
            }
        }
    )+};
    (@async $($reader:ty, $writer:ty);+) => {$(
        impl embedded_io_async::Read for $reader {
            async fn read(&mut self, data: &mut [u8]) -> Result<usize, Error> {
                Input::read_async(self.as_mut(), data).await
            }

            async fn read_exact(&mut self, mut data: &mut [u8]) -> duplex::ReadExactResult {
                loop {
                    match Input::read_async(self.as_mut(), data).await? {
                        len if len == data.len() => return Ok(()),
                        0 => return Err(embedded_io::ReadExactError::UnexpectedEof),
                        len => data = &mut data[len..],
                    }
                    $crate::wait::yield_now().await;
                }
            }
        }

        impl embedded_io_async::Write for $writer {
            async fn write(&mut self, data: &[u8]) -> Result<usize, Error> {
                Output::write_async(self.as_mut(), data).await
            }

            async fn write_all(&mut self, data: &[u8]) -> Result<(), Error> {
                Output::submit_all_async(self.as_mut(), data).await
            }

            async fn flush(&mut self) -> Result<(), Error> {
                Output::flush_async(self.as_mut()).await
            }
        }
    )+};
}

pub(super) use duplex;

#[cfg(feature = "embedded-io")]
pub(super) type ReadExactResult = Result<(), embedded_io::ReadExactError<Error>>;

#[cfg(feature = "embedded-io")]
impl<T, W> embedded_io::ErrorType for super::support::Blocking<T, W> {
    type Error = Error;
}

#[cfg(feature = "embedded-io")]
impl embedded_io::Error for Error {
    fn kind(&self) -> embedded_io::ErrorKind {
        use crate::SocketError;
        use embedded_io::ErrorKind;

        match self {
            Self::TimedOut => ErrorKind::TimedOut,
            Self::PortRemoved(_) => ErrorKind::NotConnected,
            Self::NeedsReset | Self::Stopped | Self::Broken(_) => ErrorKind::ConnectionReset,
            Self::BadLength { .. } | Self::BadReply => ErrorKind::InvalidData,
            Self::Socket(error) => match error {
                SocketError::Refused => ErrorKind::ConnectionRefused,
                SocketError::Reset | SocketError::TransportReset => ErrorKind::ConnectionReset,
                SocketError::Closed | SocketError::Unacknowledged { .. } => ErrorKind::BrokenPipe,
                SocketError::CreditOverrun | SocketError::BadPacket => ErrorKind::InvalidData,
                SocketError::PortInUse(_) => ErrorKind::AddrInUse,
                _ => ErrorKind::OutOfMemory,
            },
            _ => ErrorKind::Other,
        }
    }
}
