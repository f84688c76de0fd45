//! The `virtio_mmio.device=` kernel parameter.

/// A virtio-mmio device that the kernel's command line announces, as Firecracker does on x86.
///
/// ```
/// use virtq::transport::MmioParameter;
///
/// let command_line = "console=ttyS0 virtio_mmio.device=4K@0xc0001000:6 virtio_mmio.device=512@0xc0002000:7";
/// let devices = MmioParameter::parse_all(command_line).collect::<Result<Vec<_>, _>>()?;
/// assert_eq!(devices[1], MmioParameter { base: 0xc000_2000, size: 512, irq: 7, id: 1 });
/// # Ok::<(), virtq::transport::MmioParameterError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MmioParameter {
    /// The physical address of its registers.
    pub base: u64,
    /// Their length in bytes.
    pub size: usize,
    /// Its interrupt line.
    pub irq: u32,
    /// The id that the parameter gives, or else one more than the previous device's, from 0.
    pub id: u32,
}

/// A `virtio_mmio.device=` parameter that does not parse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "virtio_mmio.device={value}: <{field}> is missing or invalid; expected <size>[K|M|G]@<base>:<irq>[:<id>], with a nonzero size and irq"
)]
pub struct MmioParameterError<'a> {
    /// The text after `=`.
    pub value: &'a str,
    /// `size`, `base`, `irq` or `id`.
    pub field: &'static str,
}

impl MmioParameter {
    /// Parses each `virtio_mmio.device=<size>@<base>:<irq>[:<id>]` in `command_line`.
    ///
    /// The syntax is Linux's: `size` and `base` are decimal, `0x` hexadecimal or `0` octal, `size` may end in
    /// one of `KMGTPE`, double quotes group words, `-` in the name is `_`, and `--` ends the parameters. Unlike
    /// Linux, it also rejects an empty region, a negative number and an overflow.
    pub fn parse_all(
        command_line: &str,
    ) -> impl Iterator<Item = Result<Self, MmioParameterError<'_>>> {
        // Patterns in this file are arrays, since a search for one `char` links a panic.
        let (mut is_quoted, mut next_id) = (false, 0);
        let words = command_line.split(move |character: char| {
            is_quoted ^= character == '"';
            character.is_ascii_whitespace() && !is_quoted
        });
        words.map(|word| word.trim_matches(['"'])).take_while(|&word| word != "--").filter_map(
            move |word| {
                let (name, value) = word.split_once(['=']).unwrap_or((word, ""));
                matches!(name, "virtio_mmio.device" | "virtio-mmio.device").then(|| {
                    let value = value.trim_start_matches(['"']);
                    let device = Self::parse(value, next_id)
                        .map_err(|field| MmioParameterError { value, field })?;
                    next_id = device.id.wrapping_add(1);
                    Ok(device)
                })
            },
        )
    }

    /// The error is the name of the first invalid field.
    fn parse(value: &str, default_id: u32) -> Result<Self, &'static str> {
        let (size, rest) = value.split_once(['@']).unwrap_or((value, ""));
        let mut fields = rest.splitn(3, [':']);
        let size = parse_size(size).filter(|&size| size != 0).ok_or("size")?;
        let base = fields.next().and_then(parse_integer);
        let base = base.filter(|base| base.checked_add(size as u64 - 1).is_some()).ok_or("base")?;
        let parse_decimal = |digits| u32::try_from(parse_digits(digits, 10)?).ok();
        let irq = fields.next().and_then(parse_decimal).filter(|&irq| irq != 0).ok_or("irq")?;
        let id = fields.next().map_or(Some(default_id), parse_decimal).ok_or("id")?;
        Ok(Self { base, size, irq, id })
    }
}

/// A final `E` of a hexadecimal number is a digit, so the suffix is tried second.
fn parse_size(text: &str) -> Option<usize> {
    let size = parse_integer(text).or_else(|| {
        let mut characters = text.chars();
        let suffix = characters.next_back()?.to_ascii_uppercase();
        let (_, power) = "KMGTPE".chars().zip(1..).find(|&(unit, _)| unit == suffix)?;
        parse_integer(characters.as_str())?.checked_mul(1 << (10 * power))
    });
    size?.try_into().ok()
}

fn parse_integer(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => parse_digits(digits, 16),
        None => parse_digits(text, if text.starts_with('0') { 8 } else { 10 }),
    }
}

/// Unlike `from_str_radix`, it accepts no sign.
fn parse_digits(digits: &str, radix: u32) -> Option<u64> {
    digits.chars().try_fold(None, |value: Option<u64>, character| {
        let digit = character.to_digit(16).filter(|&digit| digit < radix)?;
        value.unwrap_or(0).checked_mul(radix.into())?.checked_add(digit.into()).map(Some)
    })?
}
