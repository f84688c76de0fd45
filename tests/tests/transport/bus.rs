//! Scanning, BAR assignment, and the stock ways to reach a bus.

use std::assert_matches;
use std::cell::Cell;
use std::ops::Range;

use virtq::pci::{
    self, Apertures, BarRegion, BarSpace, ConfigAccess, Ecam, MapBars, Mapping, PciAddress,
};
use virtq::transport::Registers;
use virtq::wire::Width;
use virtq::{Blk, DeviceType, Error, Pci, PciError, Spin};
use virtq_emu::Interface;

use crate::fixture::{attach_disk, raw_function};

pub const APERTURES: Apertures = Apertures { memory: 0x4000_0000..0x8000_0000, io: 0..0x1_0000 };

/// A function, with registers by word. It names them by number, apart from the driver's constants.
struct Node {
    slot: u8,
    words: [Cell<u32>; 16],
    writable: [u32; 16],
    /// The word, kind and size of each BAR.
    bars: Vec<(usize, u32, u64)>,
    behind: Option<Bus>,
}

struct Bus(Vec<Node>);

const MEMORY: u32 = 0;
const IO: u32 = 1;
const WIDE: u32 = 0xc;

fn endpoint(device: u8, function: u8, bars: &[(u32, u64)]) -> Node {
    let (mut words, mut writable, mut bar_layouts) = ([0; 16], [0; 16], Vec::new());
    (words[0], writable[1]) = (0x1042_1af4, 0x407);
    let mut word = 4;
    for &(kind, size) in bars {
        bar_layouts.push((word, kind, size));
        words[word] = kind;
        for half in 0..if kind == WIDE { 2 } else { 1 } {
            writable[word] = (!(size - 1) >> (32 * half)) as u32;
            word += 1;
        }
    }
    let slot = device << 3 | function;
    Node { slot, words: words.map(Cell::new), writable, bars: bar_layouts, behind: None }
}

fn bridge(device: u8, behind: Vec<Node>) -> Node {
    let mut node = endpoint(device, 0, &[(MEMORY, 0x1000)]).with(0, 0x0001_1b36).with(3, 1 << 16);
    node.writable[6..10].copy_from_slice(&[u32::MAX, 0xf0f0, 0xfff0_fff0, 0xfff0_fff0]);
    node.behind = Some(Bus(behind));
    node
}

impl Node {
    fn with(self, word: usize, value: u32) -> Self {
        self.words[word].set(value);
        self
    }

    fn word(&self, word: usize) -> u64 {
        self.words[word].get().into()
    }

    /// What a bridge forwards, in memory and in I/O space.
    fn forwarded(&self) -> [Range<u64>; 2] {
        let (io, memory) = (self.word(7), self.word(8));
        [
            (memory & 0xffff) << 16..(memory & !0xffff) + (1 << 20),
            (io & 0xff) << 8..(io & 0xff00) + 0x1000,
        ]
    }
}

impl Bus {
    /// Routes an access as bridges do: by the numbers that they hold now.
    fn find(&self, own: u8, address: PciAddress) -> Option<&Node> {
        if address.bus() == own {
            return self.0.iter().find(|node| node.slot == address.bits() as u8);
        }
        let mut claims = self.0.iter().filter_map(|node| {
            let [_, first, last, _] = node.words[6].get().to_le_bytes();
            (first..=last).contains(&address.bus()).then_some((node.behind.as_ref()?, first))
        });
        let (bus, number) = claims.next()?;
        assert!(claims.next().is_none(), "two bridges claim {address}");
        bus.find(number, address)
    }

    /// Checks that whatever decodes here lies within `ranges` and overlaps nothing, and counts the
    /// BARs that decode.
    fn check(&self, ranges: &[Range<u64>; 2]) -> usize {
        let (mut taken, mut count) = ([vec![], vec![]], 0);
        for node in &self.0 {
            for &(word, kind, size) in &node.bars {
                let space = usize::from(kind == IO);
                if node.word(1) & [2, 1][space] != 0 {
                    let high = if kind == WIDE { node.word(word + 1) << 32 } else { 0 };
                    let start = high | node.word(word) & !u64::from(kind);
                    taken[space].push(start..start + size);
                    count += 1;
                }
            }
            if let Some(behind) = &node.behind {
                assert_eq!(node.word(1) & 7, 7, "a bridge forwards both ways");
                assert!(node.word(9) & 0xffff > node.word(9) >> 16, "nothing is prefetchable");
                count += behind.check(&node.forwarded());
                taken.iter_mut().zip(node.forwarded()).for_each(|(all, range)| all.push(range));
            }
        }
        for (mut taken, within) in taken.into_iter().zip(ranges) {
            taken.retain(|range| !range.is_empty());
            taken.sort_by_key(|range| range.start);
            assert!(taken.is_sorted_by(|a, b| a.end <= b.start), "{taken:x?}");
            let inside =
                |range: &Range<u64>| within.start.max(1) <= range.start && range.end <= within.end;
            assert!(taken.iter().all(inside), "{taken:x?} in {within:x?}");
        }
        count
    }

    /// Assigns BARs, and returns the outcome and how many decode.
    fn assign(&self, apertures: Apertures) -> (Result<(), Error>, usize) {
        let ranges =
            [&apertures.memory, &apertures.io].map(|range| range.start.into()..range.end.into());
        // SAFETY: nothing is behind these registers.
        (unsafe { pci::assign_bars(self, apertures) }, self.check(&ranges))
    }
}

impl ConfigAccess for Bus {
    fn read(&self, address: PciAddress, offset: u8) -> u32 {
        self.find(0, address).map_or(u32::MAX, |node| node.words[usize::from(offset / 4)].get())
    }

    unsafe fn write(&self, address: PciAddress, offset: u8, value: u32) {
        let (node, word) = (self.find(0, address).unwrap(), usize::from(offset / 4));
        assert_ne!(node.word(2) >> 16, 0x0600, "a host bridge is written");
        let is_bar = node.bars.iter().any(|&(index, ..)| index == word);
        assert!(!is_bar || node.word(1) & 3 == 0, "a BAR moves while decoding is enabled");
        node.words[word].update(|old| old ^ (old ^ value) & node.writable[word]);
    }
}

fn format_addresses(scan: pci::Scan<'_>) -> String {
    scan.map(|function| function.address().to_string()).collect::<Vec<_>>().join(" ")
}

/// Every slot of every bus reads as this.
struct FnBus(fn(PciAddress, u8) -> u32);

impl ConfigAccess for FnBus {
    fn read(&self, address: PciAddress, offset: u8) -> u32 {
        self.0(address, offset)
    }

    unsafe fn write(&self, _: PciAddress, _: u8, _: u32) {}
}

#[test]
fn other_functions_count_only_on_a_device_with_the_multi_function_bit() {
    let bus = Bus(vec![
        endpoint(1, 0, &[]),
        endpoint(1, 1, &[]),
        endpoint(2, 3, &[]),
        endpoint(31, 0, &[]).with(3, 0x80 << 16),
        endpoint(31, 2, &[]),
        endpoint(31, 7, &[]),
    ]);
    assert_eq!(format_addresses(pci::scan(&bus)), "00:01.0 00:1f.0 00:1f.2 00:1f.7");
}

#[test]
fn a_tree_of_bridges_gets_numbers_and_addresses() {
    let disk = |device| endpoint(device, 0, &[(IO, 0x80), (MEMORY, 0x1000), (WIDE, 0x4000)]);
    let bus = Bus(vec![
        endpoint(0, 0, &[]).with(2, 0x0600 << 16),
        bridge(1, vec![disk(0), bridge(4, vec![endpoint(9, 0, &[(WIDE, 16 << 20)])]), disk(5)]),
        // Firmware left this one answering, above 4 GiB.
        disk(2).with(1, 3).with(7, 0x80),
        // Its old number is the one that the first bridge will get.
        bridge(3, vec![]).with(6, 0x01_01_00),
        bridge(4, vec![disk(0)]),
    ]);
    assert_eq!(bus.assign(APERTURES), (Ok(()), 4 * 3 + 1 + 4));
    assert_eq!(
        format_addresses(pci::scan(&bus)),
        "00:00.0 00:01.0 00:02.0 00:03.0 00:04.0 01:00.0 01:04.0 01:05.0 02:09.0 04:00.0"
    );
}

#[test]
fn a_bar_that_does_not_fit_is_named_and_the_rest_are_assigned() {
    let exhausted = Err(PciError::ApertureExhausted(PciAddress::new(0, 1, 0).unwrap()).into());
    for size in [1 << 31, 8 << 30, 1 << 63] {
        let bus = Bus(vec![endpoint(1, 0, &[(WIDE, size)]), endpoint(2, 0, &[(MEMORY, 0x1000)])]);
        assert_eq!(bus.assign(APERTURES), (exhausted, 1));
    }
    let bus = || Bus(vec![endpoint(1, 0, &[(IO, 0x80), (MEMORY, 0x1000)])]);
    assert_eq!(bus().assign(Apertures { io: 0..0x80, ..APERTURES }), (exhausted, 1));
    assert_eq!(bus().assign(Apertures { io: 0..0, ..APERTURES }), (Ok(()), 1));
}

#[test]
fn a_bridge_forwards_nothing_outside_the_apertures() {
    // Arm's `virt` machine has an aperture that ends inside a bridge's block, with I/O space next.
    let bus = Bus(vec![bridge(1, vec![endpoint(0, 0, &[(MEMORY, 0x1000)])])]);
    let (outcome, _) = bus.assign(Apertures { memory: 0x3ee0_0000..0x3eff_0000, ..APERTURES });
    assert_eq!(outcome, Err(PciError::ApertureExhausted(PciAddress::new(1, 0, 0).unwrap()).into()));
}

#[test]
fn bridge_depth_and_count_are_bounded() {
    let deep = (0..9).fold(endpoint(0, 0, &[]), |behind, _| bridge(0, vec![behind]));
    let too_deep = PciError::TooManyBridges(PciAddress::new(8, 0, 0).unwrap());
    assert_eq!(Bus(vec![deep]).assign(APERTURES), (Err(too_deep.into()), 9));

    // Every function is a bridge, and between them they lead to every bus from every bus.
    let cyclic_bus = FnBus(|address, offset| match offset {
        0x00 => 0x0001_1b36,
        0x0c => 0x81 << 16,
        0x18 => u32::from(address.bits() as u8) << 8,
        _ => 0,
    });
    assert_eq!(pci::scan(&cyclic_bus).count(), 1 << 16);
    // SAFETY: nothing is behind these registers.
    let outcome = unsafe { pci::assign_bars(&cyclic_bus, APERTURES) };
    assert_matches!(outcome, Err(Error::Pci(PciError::TooManyBridges(_))));
}

#[test]
fn another_root_bus_is_scanned_on_request() {
    let buses = FnBus(|address, offset| u32::from(address.device() == 3 && offset == 0));
    assert_eq!(format_addresses(pci::scan(&buses)), "00:03.0");
    assert_eq!(format_addresses(pci::scan(&buses).with_root(0xff)), "00:03.0 ff:03.0");
}

#[test]
fn a_disk_works_at_the_addresses_that_it_is_given() {
    for interface in [Interface::Pci, Interface::LegacyPci] {
        let (machine, device) = attach_disk(interface);
        let raw = raw_function(&device);
        let map = |region: BarRegion| {
            let aperture = if region.space == BarSpace::Io { 1..0x1000 } else { APERTURES.memory };
            assert!(aperture.contains(&region.address.try_into().unwrap()));
            raw.window(region)
        };
        // SAFETY: nothing else drives the function.
        let transport = unsafe {
            pci::assign_bars(&raw, APERTURES).unwrap();
            Pci::probe(pci::scan(&raw).next().unwrap(), map)
        };
        let mut disk = Blk::new(transport.unwrap().unwrap(), machine.platform()).unwrap();
        disk.write(0, &[3; 512], Spin).unwrap();
        device.assert_no_violations();
    }
}

#[test]
fn ecam_is_little_endian_and_ends_with_its_window() {
    let mut memory = vec![0u32; (1 << 20) / 4];
    let function = (5 << 15) / 4;
    memory[function] = u32::from_ne_bytes([0xf4, 0x1a, 0x42, 0x10]);
    memory[function + 0x3c / 4] = u32::from_ne_bytes([11, 2, 0, 0]);
    // SAFETY: the memory outlives the last use of the value.
    let ecam = unsafe { Ecam::new(memory.as_mut_ptr().cast(), 1 << 20) }.unwrap();
    assert_eq!(format_addresses(pci::scan(&ecam).with_root(1)), "00:05.0");
    let found = pci::scan(&ecam).next().unwrap();
    assert_eq!(found.device_type(), Some(DeviceType::BLOCK));
    assert_eq!((found.interrupt_pin(), found.interrupt_line()), (Some(1), 11));
    // SAFETY: nothing is behind these registers.
    unsafe { ecam.write(found.address(), 0x10, 0x0403_0201) };
    assert_eq!(memory[function + 4].to_ne_bytes(), [1, 2, 3, 4]);
}

#[test]
fn an_ecam_region_may_start_at_any_bus() {
    let mut memory = vec![0u32; (2 << 20) / 4];
    // A bridge at 40:01.0, and a disk in the first slot of the next bus.
    let (bridge, disk) = ((1 << 15) / 4, (1 << 20) / 4);
    memory[bridge] = 0x0001_1b36u32.to_le();
    memory[bridge + 3] = (1u32 << 16).to_le();
    memory[disk] = 0x1042_1af4u32.to_le();
    let base = memory.as_mut_ptr().cast();
    // SAFETY: the memory outlives the last use of each value.
    let map = |len| unsafe { Ecam::new(base, len) }.unwrap().with_first_bus(64);
    // SAFETY: nothing is behind these registers.
    let assign = |ecam: &Ecam| unsafe { pci::assign_bars(ecam, APERTURES) };

    let ecam = map(2 << 20);
    assert_eq!(ecam.bus_range(), 64..=65);
    assert_eq!(ecam.read(PciAddress::new(0, 1, 0).unwrap(), 0), u32::MAX);
    let too_many = PciError::TooManyBridges(PciAddress::new(64, 1, 0).unwrap());
    assert_eq!(assign(&map(1 << 20)), Err(too_many.into()));
    assert_eq!(assign(&ecam), Ok(()));
    assert_eq!(format_addresses(pci::scan(&ecam)), "40:01.0 41:00.0");
}

#[test]
fn a_mapping_offsets_each_space_and_refuses_what_it_cannot_reach() {
    let mut memory = [[1, 2, 3, 4], [5, 6, 7, 8]].map(u32::from_ne_bytes);
    let base = memory.as_mut_ptr().expose_provenance();
    let mut mapping = Mapping::offset(base.wrapping_sub(0xc000_0000)).io_at(base - 0x1000);
    // SAFETY: each window that is read lies in `memory`.
    let mut map = |space, address| unsafe { mapping.map(BarRegion { space, address, len: 4 }) };
    assert_eq!(map(BarSpace::Memory, 0xc000_0000).unwrap().read(0, Width::Word), 0x0403_0201);
    assert_eq!(map(BarSpace::Io, 0x1004).unwrap().read(2, Width::Half), 0x0807);
    assert!(map(BarSpace::Io, 0x1_0000).is_none());
    assert!(map(BarSpace::Memory, u64::MAX - 1).is_none());
}
