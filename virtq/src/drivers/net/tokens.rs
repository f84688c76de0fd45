//! The tokens through which `smoltcp` and `embassy-net` reach the driver's buffers.

use super::rx::{Frame, Rx};
use super::tx::Tx;
use crate::Error;

/// A received frame, for a network stack to read.
#[derive(Debug)]
pub struct RxToken<'a>(pub(super) &'a mut Rx);

/// A free buffer, for a network stack to fill. Consuming it panics if the length is more than the driver's
/// capabilities allow.
#[derive(Debug)]
pub struct TxToken<'a>(pub(super) &'a mut Tx);

impl RxToken<'_> {
    pub(super) fn read_frame<R>(self, read: impl FnOnce(&mut [u8]) -> R) -> R {
        let finish_checksum = |frame: &mut Frame<'_>| {
            frame.finish_checksum();
            true
        };
        self.read_frame_if(finish_checksum, read)
    }

    /// Passes `read` the frame if `accept` returns `true`, and otherwise an empty one.
    #[inline]
    pub(super) fn read_frame_if<R>(
        self,
        accept: impl FnOnce(&mut Frame<'_>) -> bool,
        read: impl FnOnce(&mut [u8]) -> R,
    ) -> R {
        let Ok(Some(mut frame)) = self.0.peek() else { return read(&mut []) };
        let is_accepted = accept(&mut frame);
        let value = read(if is_accepted { &mut frame.data } else { &mut [] });
        self.0.release();
        value
    }
}

impl TxToken<'_> {
    pub(super) fn write_frame<R>(self, len: usize, write: impl FnOnce(&mut [u8]) -> R) -> R {
        self.send_with(|tx, value| {
            tx.push(len, |frame| {
                *value = Some(write(frame));
                Ok(())
            })
        })
    }

    /// Sends the frame that `push` adds, and returns the value that it stores.
    #[inline]
    pub(super) fn send_with<R>(
        self,
        push: impl FnOnce(&mut Tx, &mut Option<R>) -> Result<Option<()>, Error>,
    ) -> R {
        let mut value = None;
        // Neither trait can report an invalid frame or a failed queue.
        let _ = push(self.0, &mut value);
        let _ = self.0.kick();
        value.expect("a token has a free buffer, and a frame is within the capabilities")
    }
}
