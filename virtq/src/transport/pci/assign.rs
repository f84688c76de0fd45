//! Bus numbering and BAR assignment, for machines without firmware.

use core::ops::Range;

use super::function::FunctionMut;
use super::scan::BusFunctions;
use super::{BarSpace, ConfigAccess};
use crate::wire::pci::{Command, bridge, header};
use crate::{Error, PciError};

/// The maximum number of bridges between the root bus and a function. It bounds the stack.
const MAX_DEPTH: u8 = 8;

/// The bus addresses that the host bridge forwards: the `ranges` of its device-tree node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Apertures {
    /// Memory space below 4 GiB. BARs of 64 bits go here too.
    pub memory: Range<u32>,
    /// I/O space. If it is empty, I/O BARs get no address, and that is no error.
    pub io: Range<u32>,
}

/// Numbers every bridge and assigns every BAR an address, replacing earlier assignments.
///
/// It continues past a BAR that does not fit, or a bridge more than 8 deep, and then returns the
/// first such error. Everything else on the bus is usable.
///
/// # Safety
///
/// No function on the bus is in use, and nothing else lies in the apertures.
pub unsafe fn assign_bars(config: &dyn ConfigAccess, apertures: Apertures) -> Result<(), Error> {
    let (root_bus, max_bus) = config.bus_range().into_inner();
    let mut assigner = Assigner {
        config,
        has_io: !apertures.io.is_empty(),
        memory: Allocator::new(apertures.memory, bridge::MEMORY_UNIT),
        io: Allocator::new(apertures.io, bridge::IO_UNIT),
        last_bus: root_bus,
        max_bus,
        result: Ok(()),
    };
    assigner.assign_bus(root_bus, 0);
    Ok(assigner.result?)
}

/// A bump allocator over an aperture.
struct Allocator {
    next: u64,
    end: u64,
    /// The size of the blocks that a bridge forwards.
    unit: u64,
}

impl Allocator {
    fn new(aperture: Range<u32>, unit: u32) -> Self {
        // Address 0 means "not assigned".
        Self { next: aperture.start.max(1).into(), end: aperture.end.into(), unit: unit.into() }
    }

    /// Allocates `size` bytes, a power of two, aligned to their size.
    fn allocate(&mut self, size: u64) -> Option<u32> {
        let start = round_up(self.next, size);
        self.next = start.checked_add(size).filter(|&end| end <= self.end)?;
        Some(start as u32)
    }

    /// Advances to where a bridge's window can start or end. The root bus has its BARs by then, so a
    /// last partial block is discarded: a bridge would forward the whole of it.
    fn align_to_block(&mut self) -> u64 {
        self.end &= !(self.unit - 1);
        self.next = round_up(self.next, self.unit);
        self.next
    }

    /// The first and last block from `start` to `next`. An empty window has its first above its last.
    fn finish_window(&mut self, start: u64) -> (u32, u32) {
        let (end, mask) = (self.align_to_block(), !(self.unit as u32 - 1));
        if end == start { (mask, 0) } else { (start as u32, (end - 1) as u32 & mask) }
    }
}

fn round_up(address: u64, power_of_two: u64) -> u64 {
    (address + (power_of_two - 1)) & !(power_of_two - 1)
}

/// Only `assign_bars` creates one, so its caller's promise holds throughout.
struct Assigner<'a> {
    config: &'a dyn ConfigAccess,
    has_io: bool,
    memory: Allocator,
    io: Allocator,
    last_bus: u8,
    max_bus: u8,
    result: Result<(), PciError>,
}

impl Assigner<'_> {
    fn assign_bus(&mut self, bus: u8, depth: u8) {
        let functions = BusFunctions::new(self.config, bus)
            // Disabling a host bridge, even to size it, can make RAM inaccessible.
            .filter(|function| function.read_u16(header::CLASS) != header::HOST_BRIDGE)
            // SAFETY: no function is in use, and BARs move only into the apertures.
            .map(|function| unsafe { FunctionMut::new(function) });
        let bridges = functions.clone().filter(|function| function.header_type() == header::BRIDGE);
        // Old bus numbers are cleared first, or two bridges could claim one bus.
        bridges.clone().for_each(|bridge| set_buses(bridge, 0, 0));
        functions.for_each(|function| self.assign_function(function));
        bridges.for_each(|bridge| self.assign_bridge(bridge, depth + 1));
    }

    // Inlined, its BARs would be on the stack once for each level of bridges.
    #[inline(never)]
    fn assign_function(&mut self, function: FunctionMut<'_>) {
        let (bars, command) = (function.size_bars(), function.command());
        function.set_command(command - Command::IO - Command::MEMORY);
        let (mut assigned, mut unassigned) = (Command::empty(), Command::empty());
        for bar in bars.iter().flatten() {
            let (allocator, is_required) = match bar.space {
                BarSpace::Memory => (&mut self.memory, true),
                BarSpace::Io => (&mut self.io, self.has_io),
            };
            let address = allocator.allocate(bar.size());
            function.set_bar_address(*bar, address.unwrap_or(0));
            *(if address.is_some() { &mut assigned } else { &mut unassigned }) |= bar.decode_bit();
            if address.is_none() && is_required {
                self.result = self.result.and(Err(PciError::ApertureExhausted(function.address())));
            }
        }
        function.set_command((command | assigned) - unassigned);
    }

    fn assign_bridge(&mut self, function: FunctionMut<'_>, depth: u8) {
        let (memory, io) = (self.memory.align_to_block(), self.io.align_to_block());
        if let Some(bus) =
            self.last_bus.checked_add(1).filter(|&bus| bus <= self.max_bus && depth <= MAX_DEPTH)
        {
            self.last_bus = bus;
            // The subordinate bus number is unknown until the buses behind it are enumerated.
            set_buses(function, bus, u8::MAX);
            self.assign_bus(bus, depth);
            set_buses(function, bus, self.last_bus);
        } else {
            self.result = self.result.and(Err(PciError::TooManyBridges(function.address())));
        }
        let (first, last) = self.memory.finish_window(memory);
        function.write_u32(bridge::MEMORY_BASE, first >> 16 | last);
        let (first, last) = self.io.finish_window(io);
        function.write_u32(bridge::IO_BASE, first >> 8 & 0xff | last & 0xff00);
        function.write_u32(bridge::IO_BASE_UPPER16, first >> 16 | last & 0xffff_0000);
        // Prefetchable BARs work in the non-prefetchable window, so this one stays empty.
        function.write_u32(bridge::PREF_MEMORY_BASE, 0xfff0);
        function.write_u32(bridge::PREF_BASE_UPPER32, 0);
        function.write_u32(bridge::PREF_LIMIT_UPPER32, 0);
        let forwarding = Command::IO | Command::MEMORY | Command::BUS_MASTER;
        function.set_command(function.command() | forwarding);
    }
}

fn set_buses(function: FunctionMut<'_>, first: u8, last: u8) {
    let latency = function.read_u8(bridge::PRIMARY_BUS + 3);
    let buses = [function.address().bus(), first, last, latency];
    function.write_u32(bridge::PRIMARY_BUS, u32::from_le_bytes(buses));
}
