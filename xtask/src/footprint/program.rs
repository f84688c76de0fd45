//! The functions and sections of a linked program.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

/// Set in the address of a Thumb function.
const THUMB_BIT: u64 = 1;

pub struct Program {
    /// The size in bytes of all instructions.
    pub code_size: u64,
    /// The size in bytes of `.rodata`.
    pub constant_size: u64,
    /// The largest comes first.
    pub functions: Vec<Function>,
}

pub struct Function {
    pub symbol: String,
    /// The demangled symbol.
    pub name: String,
    pub address: u64,
    pub size: u64,
    pub frame_size: u64,
    pub instructions: Vec<u8>,
}

impl Program {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let file = object::File::parse(&*bytes)?;
        let frame_sizes = read_frame_sizes(&file)?;
        let functions = file
            .symbols()
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() != 0)
            .map(|symbol| {
                let (name, address) = (symbol.name()?, symbol.address() & !THUMB_BIT);
                let missing = || format!("{name} is in no section");
                let section =
                    file.section_by_index(symbol.section_index().with_context(missing)?)?;
                Ok(Function {
                    symbol: name.into(),
                    name: format!("{:#}", rustc_demangle::demangle(name)),
                    address,
                    size: symbol.size(),
                    frame_size: frame_sizes.get(&address).copied().unwrap_or(0),
                    instructions: section
                        .data_range(address, symbol.size())?
                        .with_context(missing)?
                        .into(),
                })
            });
        let mut functions: Vec<_> = functions.collect::<Result<_>>()?;
        functions.sort_by_key(|function| std::cmp::Reverse(function.size));
        let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
        Ok(Self {
            code_size: code.map(|section| section.size()).sum(),
            constant_size: file.section_by_name(".rodata").map_or(0, |section| section.size()),
            functions,
        })
    }

    /// Every panic goes through `core::panicking` to the handler, which the linker otherwise drops.
    pub fn find_panics(&self) -> Vec<&str> {
        let names = self.functions.iter().map(|function| &*function.name);
        names.filter(|name| name.contains("panic") || name.contains("rust_begin_unwind")).collect()
    }
}

/// The compiler's record of each function's stack frame, by address.
fn read_frame_sizes(file: &object::File<'_>) -> Result<HashMap<u64, u64>> {
    let section = file.section_by_name(".stack_sizes").context("no stack sizes were recorded")?;
    let mut records = section.data()?;
    let mut frame_sizes = HashMap::new();
    while let Some(address) = records.split_off(..if file.is_64() { 8 } else { 4 }) {
        let address = address.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte));
        frame_sizes.insert(address & !THUMB_BIT, leb128::read::unsigned(&mut records)?);
    }
    Ok(frame_sizes)
}
