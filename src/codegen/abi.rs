//! A kernel's parameters are declared once, as [`Struct`]s. From a declaration come the fields of the CUDA struct,
//! assertions that the compiler puts them where we do, and the packing of [`Value`]s, which goes by name.

use std::fmt::Write;

use super::TmaMap;
use super::layout::Address;

#[derive(Clone, Debug)]
pub enum Type {
    U32,
    U64,
    F32,
    /// A `u32` that CUDA knows as this enum.
    Enum(&'static str),
    /// To this C type.
    Pointer(&'static str),
    /// A `CUtensorMap`, which only the driver can write.
    TmaMap,
    Array(Box<Type>, usize),
    Struct(Struct),
}

impl Type {
    pub fn array(self, length: usize) -> Self {
        Self::Array(Box::new(self), length)
    }

    /// Its size and alignment.
    fn layout(&self) -> (usize, usize) {
        match self {
            Self::U32 | Self::F32 | Self::Enum(_) => (4, 4),
            Self::U64 | Self::Pointer(_) => (8, 8),
            Self::TmaMap => (128, 64),
            Self::Array(element, length) => (element.layout().0 * length, element.layout().1),
            Self::Struct(inner) => (inner.size(), inner.alignment),
        }
    }

    fn declare(&self, name: &str) -> String {
        match self {
            Self::U32 => format!("u32 {name}"),
            Self::U64 => format!("u64 {name}"),
            Self::F32 => format!("float {name}"),
            Self::Pointer(target) => format!("{target}* {name}"),
            Self::TmaMap => format!("TensorMap {name}"),
            Self::Array(element, length) => element.declare(&format!("{name}[{length}]")),
            Self::Enum(type_name) | Self::Struct(Struct { name: type_name, .. }) => format!("{type_name} {name}"),
        }
    }
}

impl From<Struct> for Type {
    fn from(inner: Struct) -> Self {
        Self::Struct(inner)
    }
}

#[derive(Clone, Debug)]
struct Field {
    name: String,
    of: Type,
    offset: usize,
    comment: &'static str,
}

#[derive(Clone, Debug)]
pub struct Struct {
    name: &'static str,
    fields: Vec<Field>,
    end: usize,
    alignment: usize,
}

impl Struct {
    pub fn new(name: &'static str) -> Self {
        Self { name, fields: Vec::new(), end: 0, alignment: 1 }
    }

    /// Adds a field of this type for each of the `names`, which have spaces between them.
    pub fn with(mut self, of: impl Into<Type>, names: &str, comment: &'static str) -> Self {
        let of = of.into();
        let (size, alignment) = of.layout();
        for (at, name) in names.split(' ').enumerate() {
            let (offset, comment) = (self.end.next_multiple_of(alignment), if at == 0 { comment } else { "" });
            self.fields.push(Field { name: name.to_owned(), of: of.clone(), offset, comment });
            (self.end, self.alignment) = (offset + size, self.alignment.max(alignment));
        }
        self
    }

    pub fn size(&self) -> usize {
        self.end.next_multiple_of(self.alignment)
    }

    /// Lays a value out. It panics if the value does not have exactly the declared fields, which is a bug of ours.
    pub fn pack(&self, value: &Value) -> Packed {
        let mut packed = Packed { bytes: vec![0; self.size()], addresses: Vec::new(), maps: Vec::new() };
        packed.put_struct(0, self, value);
        packed
    }
}

/// The structs among these types and inside them, each once.
fn structs_in(types: Vec<&Type>) -> Vec<&Struct> {
    let mut all: Vec<&Struct> = Vec::new();
    for of in types {
        let found = match of {
            Type::Array(element, _) => structs_in(vec![element]),
            Type::Struct(outer) => {
                [structs_in(outer.fields.iter().map(|field| &field.of).collect()), vec![outer]].concat()
            }
            _ => Vec::new(),
        };
        for each in found {
            all.extend(all.iter().all(|known| known.name != each.name).then_some(each));
        }
    }
    all
}

/// The holes `fields.NAME`, with the body of each struct among these types and inside them.
pub fn holes(types: &[Type]) -> serde_json::Value {
    let line = |Field { name, of, comment, .. }: &Field| match *comment {
        "" => format!("  {};", of.declare(name)),
        _ => format!("  {};  // {comment}", of.declare(name)),
    };
    let body = |each: &Struct| each.fields.iter().map(line).collect::<Vec<_>>().join("\n").into();
    let bodies: serde_json::Map<_, _> =
        structs_in(types.iter().collect()).iter().map(|each| (each.name.into(), body(each))).collect();
    serde_json::json!({ "fields": bodies })
}

/// CUDA that compiles only if every field lies where [`Struct::pack`] puts it.
pub fn assertions(types: &[Type]) -> String {
    let mut text = "\n// ---- The host packs the parameters at these offsets ----\n\n".to_owned();
    for each @ Struct { name, fields, .. } in structs_in(types.iter().collect()) {
        let _ = write!(text, "static_assert(sizeof({name}) == {}", each.size());
        for (at, Field { name: field, offset, .. }) in fields.iter().enumerate() {
            let _ =
                write!(text, "{} && OFFSET_OF({name}, {field}) == {offset}", if at % 3 == 2 { "\n   " } else { "" });
        }
        text += ");\n";
    }
    text
}

#[derive(Clone, Debug)]
pub enum Value {
    Integer(usize),
    Float(f32),
    /// `None` is the null pointer.
    Pointer(Option<Address>),
    TmaMap(TmaMap),
    /// Elements past its end are zeros.
    Array(Vec<Value>),
    Record(Vec<(String, Value)>),
    /// For a field of any type that the kernel does not read.
    Zeros,
}

/// A [`Value::Record`], written like a struct literal.
macro_rules! record {
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        $crate::codegen::abi::Value::Record(vec![$((stringify!($name).to_owned(), record!(@ $name $($value)?).into())),*])
    };
    (@ $name:ident) => { $name };
    (@ $name:ident $value:expr) => { $value };
}
pub(crate) use record;

macro_rules! conversions {
    ($($from:ty => |$value:ident| $to:expr;)*) => {$(
        impl From<$from> for Value {
            fn from($value: $from) -> Self {
                $to
            }
        }
    )*};
}

conversions! {
    usize => |number| Self::Integer(number);
    u32 => |number| Self::Integer(number as usize);
    bool => |flag| Self::Integer(flag.into());
    crate::DType => |dtype| Self::Integer(dtype as usize);
    f32 => |number| Self::Float(number);
    Address => |address| Self::Pointer(Some(address));
    Option<Address> => |address| Self::Pointer(address);
}

impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(elements: I) -> Self {
        Self::Array(elements.into_iter().map(Into::into).collect())
    }
}

/// One parameter's bytes, and the places in them that can be filled only at a launch.
#[derive(Clone, Debug)]
pub struct Packed {
    pub bytes: Vec<u8>,
    pub addresses: Vec<(usize, Address)>,
    pub maps: Vec<(usize, TmaMap)>,
}

impl Packed {
    fn put(&mut self, at: usize, of: &Type, value: &Value) {
        let mut write = |bytes: &[u8]| self.bytes[at..][..bytes.len()].copy_from_slice(bytes);
        match (of, value) {
            (_, Value::Zeros) => {}
            // Calls are checked so that their sizes fit.
            (Type::U32 | Type::Enum(_), &Value::Integer(number)) => write(&(number as u32).to_le_bytes()),
            (Type::U64, &Value::Integer(number)) => write(&(number as u64).to_le_bytes()),
            (Type::F32, Value::Float(number)) => write(&number.to_le_bytes()),
            (Type::Pointer(_), Value::Pointer(address)) => self.addresses.extend(address.map(|address| (at, address))),
            (Type::TmaMap, Value::TmaMap(map)) => self.maps.push((at, *map)),
            (Type::Array(element, length), Value::Array(values)) if values.len() <= *length => {
                let size = element.layout().0;
                values.iter().enumerate().for_each(|(index, value)| self.put(at + index * size, element, value));
            }
            (Type::Struct(inner), _) => self.put_struct(at, inner, value),
            _ => panic!("{value:?} is no {}", of.declare("")),
        }
    }

    fn put_struct(&mut self, at: usize, Struct { name, fields, .. }: &Struct, value: &Value) {
        let Value::Record(values) = value else { panic!("{value:?} is no {name}") };
        assert_eq!(values.len(), fields.len(), "the fields of {name}");
        for field in fields {
            let found = values.iter().find(|(given, _)| *given == field.name);
            self.put(at + field.offset, &field.of, &found.unwrap_or_else(|| panic!("{name} lacks {}", field.name)).1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outer() -> Struct {
        let inner = Struct::new("Inner").with(Type::Pointer("float"), "data", "").with(Type::F32, "scale", "");
        Struct::new("Outer").with(Type::U32, "count", "of them").with(Type::from(inner).array(2), "each", "")
    }

    #[test]
    fn fields_are_packed_by_name_with_the_padding_of_c() {
        let each: Value = [record! { scale: 1.0f32, data: Address::Zeros }].into_iter().collect();
        let Packed { bytes, addresses, .. } = outer().pack(&record! { each, count: 7usize });
        assert_eq!((bytes.len(), &bytes[..4], &bytes[16..20]), (40, &[7, 0, 0, 0][..], &1f32.to_le_bytes()[..]));
        assert!(matches!(addresses[..], [(8, Address::Zeros)]));
        assert_eq!(holes(&[outer().into()])["fields"]["Outer"], "  u32 count;  // of them\n  Inner each[2];");
        assert!(
            assertions(&[outer().into()])
                .contains("sizeof(Outer) == 40 && OFFSET_OF(Outer, count) == 0 && OFFSET_OF(Outer, each) == 8")
        );
    }

    #[test]
    #[should_panic(expected = "Outer lacks each")]
    fn a_misnamed_field_is_noticed() {
        outer().pack(&record! { count: 7usize, all: Value::Zeros });
    }
}
