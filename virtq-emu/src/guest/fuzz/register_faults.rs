//! Registers and PCI configuration space that return wrong values.

use super::input::FuzzInput;

/// After this many consecutive polls, every register reads as 0. That confirms a reset that a faulty
/// register hides, without which a correct driver leaks.
const MAX_POLLS: u32 = 64;

/// The same for a whole run, since a poll that checks several queues writes new values to select them.
const MAX_TOTAL_POLLS: u32 = 2048;

/// One register that returns a wrong value.
#[derive(Debug)]
struct RegisterFault {
    is_in_config_space: bool,
    /// If it is `None`, it becomes that of whichever register is read when `delay` reaches 0.
    offset: Option<usize>,
    /// How many more reads are correct, so that two reads of one register can differ.
    delay: u32,
    and_mask: u32,
    xor_mask: u32,
}

impl RegisterFault {
    fn new(input: &mut FuzzInput<'_>) -> Self {
        let (kind, position): (u8, u8) = input.read();
        let is_in_config_space = kind & 1 != 0;
        let shift = 8 * (position % 4);
        let (and_mask, xor_mask) = match kind >> 1 & 3 {
            0 => (0, input.perturb(0) as u32),
            1 => (!0, 1 << input.choose_index(32)),
            _ => (!(0xff << shift), u32::from(input.read_u8()) << shift),
        };
        let (offset, delay) = if is_in_config_space {
            (Some(usize::from(position & !3)), [0, 0, 0, 1, 2, 3, 5, 9][usize::from(kind >> 5)])
        } else {
            (None, u32::from(position / 4) % 24)
        };
        Self { is_in_config_space, offset, delay, and_mask, xor_mask }
    }

    fn apply(&mut self, offset: usize, value: u32) -> u32 {
        if self.offset.is_some_and(|own| own != offset) {
            return value;
        }
        if self.delay != 0 {
            self.delay -= 1;
            return value;
        }
        self.offset = Some(offset);
        value & self.and_mask ^ self.xor_mask
    }
}

/// The register faults of one hostile device.
#[derive(Debug, Default)]
pub(super) struct RegisterFaults {
    faults: Vec<RegisterFault>,
    /// Whether the driver has read anything but the emulated device's own values.
    pub(super) has_injected: bool,
    /// Polls since a new value was last written.
    poll_count: u32,
    total_poll_count: u32,
    last_write: u32,
}

impl RegisterFaults {
    /// A quarter of all devices have faulty registers, since those end most runs at set-up.
    pub(super) fn new(input: &mut FuzzInput<'_>) -> Self {
        let count = input.choose_index(32).saturating_sub(23);
        Self { faults: (0..count).map(|_| RegisterFault::new(input)).collect(), ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.faults.is_empty()
    }

    /// Returns what the driver reads at `offset`, where the device has `value`.
    pub(super) fn filter_read(
        &mut self,
        is_in_config_space: bool,
        offset: usize,
        value: u32,
    ) -> u32 {
        let faults =
            self.faults.iter_mut().filter(|fault| fault.is_in_config_space == is_in_config_space);
        let filtered = faults.fold(value, |value, fault| fault.apply(offset, value));
        let is_overdue = self.poll_count > MAX_POLLS || self.total_poll_count > MAX_TOTAL_POLLS;
        let filtered = if is_overdue && !is_in_config_space { 0 } else { filtered };
        self.has_injected |= filtered != value;
        filtered
    }

    pub(super) fn record_write(&mut self, value: u32) {
        // Polling a queue's reset selects the queue each time.
        if std::mem::replace(&mut self.last_write, value) != value {
            self.poll_count = 0;
        }
    }

    pub(super) fn record_poll(&mut self) {
        self.poll_count = self.poll_count.saturating_add(1);
        self.total_poll_count = self.total_poll_count.saturating_add(1);
    }
}
