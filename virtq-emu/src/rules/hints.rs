//! The likely cause of an invalid value: each common mistake is reversed, to see if the result is
//! valid.

use std::ops::Range;

use virtq::wire::DeviceAddress;

use crate::memory::GuestMemory;

const PAGE_SIZE: u64 = 4096;

const LOW_HALF: u64 = u32::MAX as u64;

/// Where x86 firmware is mapped below 1 MiB.
const FIRMWARE_AREA: Range<u64> = 0xe_0000..0x10_0000;

/// The lowest address of a higher-half kernel.
const HIGHER_HALF: u64 = 0xff00_0000_0000_0000;

pub(crate) const SWAPPED_BYTES: &str = "likely swapped bytes: rings are little-endian on every CPU";

pub(crate) const EXCHANGED_AREAS: &str = "likely the addresses of the available and used rings are \
    swapped: the driver area is the available ring, and the device area is the used ring";

const VIRTUAL_ADDRESS: &str = "likely a virtual address where a physical one belongs";

/// The offsets at which kernels commonly map physical memory.
const DIRECT_MAP_OFFSETS: [u64; 4] =
    [0xc000_0000, 0x8000_0000, 0xffff_ffff_8000_0000, 0xffff_8000_0000_0000];

/// The address widths of the lower half of common virtual address spaces. Kernels map stacks at its top.
const VIRTUAL_ADDRESS_BITS: [u32; 7] = [38, 39, 42, 47, 48, 52, 56];

/// The address ranges of a guest's memory.
pub(crate) trait AddressRanges {
    fn iter_ranges(&self) -> impl Iterator<Item = Range<u64>>;

    /// The memory itself, if the driver may be in this process.
    fn as_local_memory(&self) -> Option<&GuestMemory> {
        None
    }

    /// Whether one range contains all `len` bytes at `address`.
    fn contains_range(&self, address: u64, len: u64) -> bool {
        let end = address.checked_add(len);
        end.is_some_and(|end| {
            self.iter_ranges().any(|range| range.start <= address && end <= range.end)
        })
    }
}

impl AddressRanges for GuestMemory {
    fn iter_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.regions().map(|(start, len)| start.get()..start.offset(len).get())
    }

    fn as_local_memory(&self) -> Option<&GuestMemory> {
        Some(self)
    }
}

impl AddressRanges for Vec<Range<u64>> {
    fn iter_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.iter().cloned()
    }
}

/// Returns the result of [`diagnose_address`], followed by the ranges of `memory`.
pub(crate) fn build_address_hint(
    memory: &impl AddressRanges,
    address: DeviceAddress,
    len: u64,
    is_ring_start: bool,
) -> String {
    let cause =
        diagnose_address(memory, address.get(), len, is_ring_start).map(|cause| cause + "\n");
    format!("{}guest memory is {}", cause.unwrap_or_default(), format_ranges(memory))
}

pub(crate) fn format_ranges(memory: &impl AddressRanges) -> String {
    memory.iter_ranges().map(|range| format!("{range:#x?}")).collect::<Vec<_>>().join(", ")
}

/// Returns the likely reason that `len` bytes at `address` are not in `memory`.
pub(crate) fn diagnose_address(
    memory: &impl AddressRanges,
    address: u64,
    len: u64,
    is_ring_start: bool,
) -> Option<String> {
    if memory.contains_range(address, 1) {
        let swapped = (len as u32).swap_bytes();
        let is_swapped = len != 0
            && len.is_multiple_of(1 << 16)
            && memory.contains_range(address, swapped.into());
        return Some(if is_swapped {
            format!("{SWAPPED_BYTES}, and the length would be {swapped}")
        } else {
            "it starts in guest memory, and its length takes it past the end".to_owned()
        });
    }
    if let Some(physical) =
        memory.as_local_memory().and_then(|memory| translate_host_address(memory, address))
    {
        return Some(format!("{VIRTUAL_ADDRESS}: the device knows that byte as {physical}"));
    }
    let around_firmware = [FIRMWARE_AREA.start - 1, FIRMWARE_AREA.end];
    if FIRMWARE_AREA.contains(&address)
        && around_firmware.iter().all(|&neighbor| memory.contains_range(neighbor, 1))
    {
        return Some(
            "likely no fault of the driver: this is the x86 firmware's memory, where SeaBIOS has its \
             stack, and QEMU's microvm does not share it; give QEMU `-bios qboot.rom`"
                .to_owned(),
        );
    }
    if address == 0 {
        return Some("likely the address was never written, or lost its high 32 bits".to_owned());
    }

    let restore_high_bits = |low: u64| {
        let low = u64::from(u32::try_from(low).ok()?);
        let mut candidates = memory.iter_ranges().map(|range| range.start >> 32 << 32 | low);
        candidates.find(|&candidate| memory.contains_range(candidate, 1))
    };
    let validate = |candidate: u64| {
        (candidate != 0 && memory.contains_range(candidate, 1)).then_some(candidate)
    };
    let frame_number = (is_ring_start && address.is_multiple_of(PAGE_SIZE * PAGE_SIZE))
        .then_some(address / PAGE_SIZE);
    let corrections = [
        (
            frame_number.and_then(|number| validate(number).or_else(|| restore_high_bits(number))),
            "a byte address as the legacy frame number: QueuePFN takes address / page size",
        ),
        (validate(address.swap_bytes()), "swapped bytes: addresses are little-endian on every CPU"),
        (restore_high_bits(address), "the high 32 bits were dropped, or never written"),
        (
            validate(address & LOW_HALF).filter(|_| address >> 32 == address & LOW_HALF),
            "the low 32 bits were written to the high half too",
        ),
        (validate(address.rotate_left(32)), "the high and low halves are exchanged"),
        (
            address.checked_mul(PAGE_SIZE).and_then(validate),
            "a page number where a byte address belongs",
        ),
    ];
    // A round number can have several causes.
    let causes: Vec<_> = corrections
        .into_iter()
        .filter_map(|(corrected, cause)| Some(format!("{cause} ({:#x} would fit)", corrected?)))
        .collect();
    if !causes.is_empty() {
        Some(format!("likely {}", causes.join("\nor ")))
    } else if let Some(low) =
        validate(address & LOW_HALF).filter(|&low| i64::from(low as i32) as u64 == address)
    {
        Some(format!(
            "likely a 32-bit address that was sign-extended: use an unsigned type ({low:#x} would \
             fit)\nor a virtual address where a physical one belongs: translate it first"
        ))
    } else if let Some(physical) =
        DIRECT_MAP_OFFSETS.iter().find_map(|&offset| validate(address.checked_sub(offset)?))
    {
        Some(format!("{VIRTUAL_ADDRESS}: translate it first ({physical:#x} would fit)"))
    } else if address >= HIGHER_HALF {
        Some(format!("{VIRTUAL_ADDRESS}: translate it first"))
    } else if memory.as_local_memory().is_some() && is_near_process_memory(address) {
        Some(format!(
            "{VIRTUAL_ADDRESS}: it looks like this process's stack, heap or statics, which no device \
             can reach; take the memory from the machine's platform"
        ))
    } else {
        let is_near_top = |&bits: &u32| address >> (bits - 6) == 0x3f;
        let bits = VIRTUAL_ADDRESS_BITS.into_iter().find(is_near_top)?;
        Some(format!(
            "{VIRTUAL_ADDRESS}: it is just below 2^{bits}, the top of an address space, where \
             stacks are mapped; translate it first, or use a static buffer"
        ))
    }
}

/// Returns the device address of the byte that this process has mapped at `host_address`.
fn translate_host_address(memory: &GuestMemory, host_address: u64) -> Option<DeviceAddress> {
    memory.regions().find_map(|(start, len)| {
        let offset =
            host_address.checked_sub(memory.host_pointer(start, len)?.addr().get() as u64)?;
        (offset < len as u64).then(|| start.offset(offset as usize))
    })
}

/// Whether `address` is close to this process's stack, heap or statics.
fn is_near_process_memory(address: u64) -> bool {
    const MAX_DISTANCE: u64 = if cfg!(target_pointer_width = "64") { 1 << 36 } else { 1 << 24 };
    let (stack, heap) = (0_u8, Box::new(0_u8));
    [&raw const stack, &raw const *heap, SWAPPED_BYTES.as_ptr()]
        .map(|pointer| pointer.addr() as u64)
        .iter()
        .any(|&sample| sample.abs_diff(address) < MAX_DISTANCE.min(sample / 2))
}

/// Returns the two causes of a loop that descriptor `last` closes.
pub(crate) fn describe_loop(last: u16) -> String {
    format!(
        "descriptor {last} has NEXT set; the last descriptor of a chain must clear it\n\
         if it is not the last, its `next` is wrong or was never written"
    )
}

/// Returns the likely reason that a descriptor `index` is not below `entry_count`.
pub(crate) fn diagnose_index(index: u16, entry_count: usize) -> String {
    match index.swap_bytes() {
        u16::MAX => "0xffff does not end a chain: clearing NEXT does".to_owned(),
        swapped if usize::from(swapped) < entry_count => {
            format!("{SWAPPED_BYTES}, and it would be {swapped}")
        }
        _ => "it is a descriptor's index in its table, counted from 0".to_owned(),
    }
}

/// Returns the likely reason that a split ring's available index went from `old` to `new`.
pub(crate) fn diagnose_available_index(old: u16, new: u16, queue_size: usize) -> String {
    let swapped = new.swap_bytes();
    if (1..=queue_size).contains(&usize::from(swapped.wrapping_sub(old))) {
        format!("{SWAPPED_BYTES}, and it would be {swapped}")
    } else {
        "the index counts every request ever offered, and wraps at 65536, not at the queue size"
            .to_owned()
    }
}
