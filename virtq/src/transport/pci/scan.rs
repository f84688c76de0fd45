//! Bus enumeration.

use core::fmt;

use super::{ConfigAccess, Function, PciAddress};
use crate::wire::pci::{bridge, header};

/// Every function on the root bus and behind its bridges, once each, in order of address. It only reads.
///
/// Bridges have their bus numbers from firmware, or from [`assign_bars`](super::assign_bars).
pub fn scan(config: &dyn ConfigAccess) -> Scan<'_> {
    Scan { functions: BusFunctions::new(config, *config.bus_range().start()), reachable: [0; 8] }
}

/// The iterator that [`scan`] returns.
#[derive(Clone)]
pub struct Scan<'a> {
    functions: BusFunctions<'a>,
    /// A bit for each bus. The scan only moves to higher ones, so no bridge can make it loop.
    reachable: [u32; 8],
}

impl Scan<'_> {
    /// Also scans `bus`, on a machine whose host bridges have a root bus each.
    #[must_use]
    pub fn with_root(mut self, bus: u8) -> Self {
        self.mark_reachable(bus);
        self
    }

    fn mark_reachable(&mut self, bus: u8) {
        self.reachable[usize::from(bus / 32)] |= 1 << (bus % 32);
    }

    fn is_reachable(&self, bus: u8) -> bool {
        self.reachable[usize::from(bus / 32)] & 1 << (bus % 32) != 0
    }
}

impl<'a> Iterator for Scan<'a> {
    type Item = Function<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(function) = self.functions.next() {
                if function.header_type() == header::BRIDGE {
                    self.mark_reachable(function.read_u8(bridge::PRIMARY_BUS + 1));
                }
                return Some(function);
            }
            let bus =
                (self.functions.bus.checked_add(1)?..=u8::MAX).find(|&bus| self.is_reachable(bus));
            self.functions = BusFunctions::new(self.functions.config, bus?);
        }
    }
}

impl fmt::Debug for Scan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

/// The functions on one bus.
#[derive(Clone)]
pub(super) struct BusFunctions<'a> {
    config: &'a dyn ConfigAccess,
    bus: u8,
    /// The device and function to try next.
    next: Option<u8>,
}

impl<'a> BusFunctions<'a> {
    pub(super) fn new(config: &'a dyn ConfigAccess, bus: u8) -> Self {
        Self { config, bus, next: Some(0) }
    }
}

impl<'a> Iterator for BusFunctions<'a> {
    type Item = Function<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let slot = self.next?;
            let address = PciAddress::from_bits(u16::from_be_bytes([self.bus, slot]));
            let found = Function::at(self.config, address);
            // A device with one function may respond to all eight function numbers.
            let has_more = address.function() != 0
                || found.is_some_and(|function| {
                    function.read_u8(header::HEADER_TYPE) & header::MULTI_FUNCTION != 0
                });
            self.next = slot.checked_add(if has_more { 1 } else { 8 });
            if found.is_some() {
                return found;
            }
        }
    }
}
