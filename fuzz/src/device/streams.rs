//! A device model that uses a chain in every way, and checks which bytes that touches.

use std::fs::File;

use virtq::wire::Le32;
use virtq_emu::queue::Chain;

use crate::audit::{AuditedAccess, HostRange};
use crate::guest;
use crate::ram::Ram;
use crate::ring::Buffer;

thread_local! {
    static FILE: File = tempfile::tempfile().expect("there is a temporary directory");
}

/// Lists that are kept from one chain to the next.
pub struct Streams {
    expected: Vec<HostRange>,
    copies: Vec<HostRange>,
}

impl Streams {
    pub fn new() -> Self {
        Self { expected: Vec::with_capacity(8), copies: Vec::with_capacity(8) }
    }

    /// Reads and writes as `selector` selects. It returns the bytes written, and whether they fill the chain.
    pub fn access_chain(
        &mut self,
        chain: &mut Chain<'_, AuditedAccess>,
        buffers: &[Buffer],
        ram: &Ram,
        selector: u8,
    ) -> (u32, bool) {
        self.expected.clear();
        let (mut boundary, mut totals, mut is_cleared) = (0, [0, 0], true);
        for &Buffer { address, len, writable } in buffers {
            self.expected.extend(ram.host_ranges(address, len.into()));
            totals[usize::from(writable)] += u64::from(len);
            if !writable {
                boundary = self.expected.len();
            } else if len != 0 {
                is_cleared &= address + u64::from(len) <= guest::START + guest::LEN as u64;
            }
        }
        let actual = chain.buffers().filter(|buffer| !buffer.is_empty());
        let actual = actual.map(|buffer| buffer.addr().get()..buffer.addr().get() + buffer.len());
        assert!(
            actual.eq(self.expected.iter().cloned()),
            "the wrong buffers: expected {buffers:x?}"
        );
        let Chain { reader, writer, .. } = chain;
        assert_eq!([reader.remaining(), writer.remaining()], totals);
        // What is written elsewhere would persist into the next input.
        if selector == 0 || !is_cleared {
            return (0, totals[1] == 0);
        }

        let (len, mut bytes) = (usize::from(selector >> 3), [selector; 32]);
        let (readable, writable) = self.expected.split_at(boundary);
        if selector == 7 {
            FILE.with(|file| {
                let len = totals[0].min(16);
                assert_eq!(reader.copy_to_file(file, 0, 16).unwrap(), len);
                assert_eq!(writer.copy_from_file(file, 0, len).unwrap(), len.min(totals[1]));
                assert_eq!(writer.copy_from_file(file, 16, 1).unwrap(), 0, "the file ends here");
            });
        } else {
            let read = AuditedAccess::record_copies(&mut self.copies, || {
                let header = if selector & 1 != 0 { reader.read_value::<Le32>() } else { None };
                header.map_or(0, |_| 4) + reader.read(&mut bytes[..len])
            });
            assert_eq!(read as u64, totals[0] - reader.remaining());
            assert_is_prefix(readable, &self.copies, read as u64);
            AuditedAccess::record_copies(&mut self.copies, || {
                writer.write(&bytes[..len]);
                match selector >> 1 & 3 {
                    1 => _ = writer.write_value(Le32::new(1)),
                    2 => writer.write_zeroes(u64::MAX),
                    _ => {}
                }
            });
            assert_is_prefix(writable, &self.copies, totals[1] - writer.remaining());
        }
        ((totals[1] - writer.remaining()) as u32, writer.remaining() == 0)
    }
}

/// Checks that `copies` are the first `len` bytes of `buffers`, each once and in order.
fn assert_is_prefix(buffers: &[HostRange], copies: &[HostRange], len: u64) {
    let (mut buffers, mut rest, mut total) = (buffers.iter().cloned(), 0..0, 0);
    for copy in copies {
        if rest.is_empty() {
            rest = buffers.next().expect("a copy went past the last buffer");
        }
        assert!(copy.start == rest.start && copy.end <= rest.end, "a copy is outside its buffer");
        rest.start = copy.end;
        total += copy.len() as u64;
    }
    assert_eq!(total, len);
}
