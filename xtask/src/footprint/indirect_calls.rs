//! The possible callees of each indirect call in a 64-bit LLVM module.
//!
//! A candidate has the call's signature and has its address taken. If the call loads its callee from
//! a fixed offset, as a `dyn` call does, a function in a vtable must also be at that offset. A
//! function pointer that takes a reference is not a candidate for a call that passes a raw pointer.

use std::collections::{BTreeSet, HashMap};

struct Signature<'a> {
    /// The return type and then the parameter types.
    types: Vec<&'a str>,
    /// Whether any parameter is `dereferenceable`, which rustc marks on references to sized types.
    has_reference: bool,
}

/// Returns the symbols that each function, by symbol, may call through a pointer.
pub fn resolve_callees(llvm_ir: &str) -> HashMap<&str, BTreeSet<&str>> {
    let mut signatures = HashMap::new();
    // Each address-taken symbol, with its offset if it is a field of a constant.
    let mut references: BTreeSet<(&str, Option<usize>)> = BTreeSet::new();
    let mut bodies: Vec<(&str, Vec<&str>)> = Vec::new();
    for line in llvm_ir.lines() {
        if line.starts_with("define ") {
            let Some((before, after)) = line.split_once(" @") else { continue };
            let (symbol, parameters) = split_symbol(after);
            signatures.insert(symbol, parse_signature(before, &parameters[1..]));
            bodies.push((symbol, Vec::new()));
        } else if let Some((_, fields)) =
            line.split_once("}> <{ ").filter(|_| line.starts_with('@'))
        {
            let mut offset = 0;
            for field in split_list(fields) {
                references.extend(find_references(field).map(|symbol| (symbol, Some(offset))));
                let byte_count = field
                    .strip_prefix('[')
                    .and_then(|rest| rest.split_once(" x i8]")?.0.parse().ok());
                offset += byte_count.unwrap_or(8);
            }
        } else if line.starts_with([' ', '@']) {
            references.extend(find_references(line).map(|symbol| (symbol, None)));
            if let Some((_, body)) = bodies.last_mut() {
                body.push(line.trim_start());
            }
        }
    }

    let mut callees: HashMap<_, BTreeSet<_>> = HashMap::new();
    for (caller, body) in bodies {
        let definitions: HashMap<_, _> =
            body.iter().filter_map(|line| line.split_once(" = ")).collect();
        for (pointer, signature) in body.iter().filter_map(|line| parse_indirect_call(line)) {
            let load = definitions
                .get(pointer)
                .and_then(|definition| definition.strip_prefix("load ptr, ptr "));
            let call_offset = load.and_then(|load| find_load_offset(load, &definitions));
            // rustc marks the loads from a vtable.
            let is_dyn_call = load.is_some_and(|load| load.contains("!invariant.load"));
            let candidates = references.iter().filter(|&&(symbol, offset)| {
                let Some(candidate) = signatures.get(symbol) else { return false };
                let is_callable = match offset {
                    Some(offset) => call_offset.is_none_or(|call_offset| call_offset == offset),
                    None => !is_dyn_call && (signature.has_reference || !candidate.has_reference),
                };
                is_callable && !symbol.starts_with("entry:") && candidate.types == signature.types
            });
            callees.entry(caller).or_default().extend(candidates.map(|&(symbol, _)| symbol));
        }
    }
    callees
}

/// Returns the constant offset, from its base pointer, of the address that `operands` start with.
fn find_load_offset(operands: &str, definitions: &HashMap<&str, &str>) -> Option<usize> {
    let address = *split_list(operands).first()?;
    match definitions.get(address) {
        Some(definition) if definition.starts_with("getelementptr") => {
            match split_list(definition)[..] {
                [element, _, index, ..] if element.ends_with(" i8") => {
                    index.strip_prefix("i64 ")?.parse().ok()
                }
                _ => None,
            }
        }
        Some(definition) if definition.starts_with("phi") || definition.starts_with("select") => {
            None
        }
        _ => address.starts_with('%').then_some(0),
    }
}

/// Returns the callee and the signature of a `call` instruction, if the callee is a local value.
fn parse_indirect_call(line: &str) -> Option<(&str, Signature<'_>)> {
    let instruction =
        line.split_once(" = ").filter(|_| line.starts_with('%')).map_or(line, |parts| parts.1);
    let call = instruction
        .trim_start_matches("tail ")
        .trim_start_matches("notail ")
        .trim_start_matches("musttail ");
    let call = call.strip_prefix("call ")?;
    let start = call.find(['%', '@', '"'])?;
    let (_, arguments) = split_symbol(call[start..].strip_prefix('%')?);
    let pointer = &call[start..call.len() - arguments.len()];
    Some((pointer, parse_signature(&call[..start], arguments.strip_prefix('(')?)))
}

/// `prefix` ends with the return type, and `parameters` follows the opening parenthesis.
fn parse_signature<'a>(prefix: &'a str, parameters: &'a str) -> Signature<'a> {
    let parameters = split_list(parameters);
    let has_reference = parameters.iter().any(|parameter| parameter.contains("dereferenceable"));
    let types = parameters.into_iter().filter_map(|parameter| parameter.split(' ').next());
    let types = prefix.split_whitespace().next_back().into_iter().chain(types);
    // LLVM merges functions that differ only in these two types.
    let types = types.map(|name| if name == "ptr" { "i64" } else { name }).collect();
    Signature { types, has_reference }
}

/// Returns the global symbols in `text` that are not being called.
fn find_references(text: &str) -> impl Iterator<Item = &str> {
    let symbols = text.match_indices('@').map(|(index, _)| split_symbol(&text[index + 1..]));
    symbols.filter(|(_, rest)| !rest.starts_with('(')).map(|(symbol, _)| symbol)
}

/// Splits the possibly quoted name at the start of `text` from what follows it.
fn split_symbol(text: &str) -> (&str, &str) {
    match text.strip_prefix('"') {
        Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
        None => text.split_at(text.find(['(', ')', ',', ' ']).unwrap_or(text.len())),
    }
}

/// Splits `text` at its top-level commas, up to an unmatched closing bracket.
fn split_list(text: &str) -> Vec<&str> {
    let (mut items, mut start, mut end) = (Vec::new(), 0, text.len());
    let (mut depth, mut is_quoted) = (0, false);
    for (index, character) in text.char_indices() {
        match character {
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' if depth == 0 => {
                end = index;
                break;
            }
            ')' | ']' | '}' => depth -= 1,
            ',' if depth == 0 => {
                items.push(text[start..index].trim());
                start = index + 1;
            }
            _ => {}
        }
    }
    items.extend(Some(text[start..end].trim()).filter(|item| !item.is_empty()));
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODULE: &str = r#"
@vtable = private constant <{ [24 x i8], ptr, ptr }> <{ [24 x i8] c",)\00", ptr @first, ptr @"second<T>" }>, align 8
@other = private constant <{ [32 x i8], ptr }> <{ [32 x i8] zeroinitializer, ptr @wider }>, align 8
define internal noundef i8 @first(ptr noundef %self) {
define internal noundef range(i8 0, 2) i8 @"second<T>"(ptr captures(address, read_provenance) %self) {
define internal i8 @wider(ptr %self, i32 %more) {
define internal i8 @stored(ptr %self) {
define internal i8 @by_reference(ptr align 8 dereferenceable(16) %self) {
define internal i8 @only_called(ptr %self) {
define void @dyn_caller(ptr %self, ptr %vtable) {
  %1 = getelementptr inbounds nuw i8, ptr %vtable, i64 32
  %2 = load ptr, ptr %1, align 8, !invariant.load !1
  %3 = tail call noundef i8 %2(ptr noundef align 1 %self) #3
define void @pointer_caller(ptr %self, ptr %callback) {
  store ptr @by_reference, ptr %self, align 8
  store ptr @stored, ptr %self, align 8
  %1 = call i8 @only_called(ptr %self)
  %2 = call i8 %callback(ptr %self)
define void @reference_caller(ptr %self, ptr %callback) {
  %1 = call i8 %callback(ptr align 8 dereferenceable(16) %self)
"#;

    #[test]
    fn a_dyn_call_resolves_by_vtable_offset_and_signature() {
        assert_eq!(resolve_callees(MODULE)["dyn_caller"], ["second<T>"].into());
    }

    #[test]
    fn a_call_that_passes_a_reference_resolves_to_functions_that_take_one() {
        assert!(resolve_callees(MODULE)["reference_caller"].contains("by_reference"));
    }

    #[test]
    fn another_pointer_resolves_to_every_address_taken_function_with_its_signature() {
        assert_eq!(
            resolve_callees(MODULE)["pointer_caller"],
            ["first", "second<T>", "stored"].into()
        );
    }
}
