//! As much of a VNC client as it takes to see a cursor and to resize a window.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use embedded_graphics::pixelcolor::Rgb888;
use embedded_graphics::prelude::Point;

const RICH_CURSOR: i32 = -239;
const EXTENDED_DESKTOP_SIZE: i32 = -308;

pub struct VncClient(UnixStream);

pub struct Cursor {
    pub hot_spot: Point,
    /// `None` where it is clear.
    pub pixels: Vec<Option<Rgb888>>,
}

impl VncClient {
    pub fn connect(socket: &Path) -> Result<Self> {
        let mut vnc_client = Self(UnixStream::connect(socket)?);
        vnc_client.0.set_read_timeout(Some(Duration::from_secs(60)))?;
        // The version; no security; and a shared session.
        let handshake: [(&[u8], &[u8]); 3] =
            [(b"RFB 003.008\n", b"RFB 003.008\n"), (&[1, 1], &[1]), (&[0; 4], &[1])];
        for (expected, reply) in handshake {
            let received = vnc_client.read(expected.len())?;
            ensure!(received == expected, "the VNC server sent {}", received.escape_ascii());
            vnc_client.0.write_all(reply)?;
        }
        let start = vnc_client.read(24)?;
        ensure!(
            start[4..7] == [32, 24, 0] && start[14..17] == [16, 8, 0],
            "VNC's pixels are not BGRX"
        );
        // The desktop's name.
        vnc_client.read(u16::from_be_bytes([start[22], start[23]]).into())?;
        Ok(vnc_client)
    }

    /// QEMU sends the cursor as soon as a client requests its encoding.
    pub fn read_cursor(&mut self) -> Result<Cursor> {
        self.accept(RICH_CURSOR)?;
        let start = self.read(16)?;
        ensure!(start[0] == 0 && start[12..] == RICH_CURSOR.to_be_bytes(), "VNC sent no cursor");
        let [x, y, width, height] =
            [4, 6, 8, 10].map(|offset| u16::from_be_bytes([start[offset], start[offset + 1]]));
        ensure!((width, height) == (64, 64), "the cursor is {width}x{height}");
        let (colors, mask) = (self.read(64 * 64 * 4)?, self.read(64 * 64 / 8)?);
        let pixels = colors.as_chunks().0.iter().enumerate().map(|(number, &[b, g, r, _])| {
            (mask[number / 8] << (number % 8) >= 0x80).then_some(Rgb888::new(r, g, b))
        });
        Ok(Cursor { hot_spot: Point::new(x.into(), y.into()), pixels: pixels.collect() })
    }

    pub fn resize(&mut self, width: u16, height: u16) -> Result<()> {
        self.accept(EXTENDED_DESKTOP_SIZE)?;
        // `SetDesktopSize`, and its one screen: an id, a corner, a size and flags.
        let words = [251 << 8, width, height, 1 << 8, 0, 0, 0, 0, width, height, 0, 0];
        Ok(self.0.write_all(words.map(u16::to_be_bytes).as_flattened())?)
    }

    /// Sends `SetEncodings`.
    fn accept(&mut self, encoding: i32) -> Result<()> {
        Ok(self.0.write_all([[2, 0, 0, 1], encoding.to_be_bytes()].as_flattened())?)
    }

    fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
