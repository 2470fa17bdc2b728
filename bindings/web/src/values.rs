//! JavaScript's values as the library's, and back. Nothing is coerced: -1 or 1.5 is no length.

use js_sys::{Array, Object, Reflect};
use tilefold::{DType, Error, Layout, Result, Role};
use wasm_bindgen::prelude::*;

/// An error on its way to JavaScript, where `kind` names its variant.
pub struct Thrown(Error);

impl From<Error> for Thrown {
    fn from(error: Error) -> Self {
        Thrown(error)
    }
}

impl From<Thrown> for JsValue {
    fn from(Thrown(error): Thrown) -> Self {
        let kind = match error {
            Error::Invalid { .. } => "Invalid",
            Error::Limit { .. } => "Limit",
            Error::Unsupported(_) => "Unsupported",
            Error::Unavailable(_) => "Unavailable",
            Error::BadIndex { .. } => "BadIndex",
            Error::PoolFull { .. } => "PoolFull",
            Error::OutOfMemory(_) => "OutOfMemory",
            _ => "Device",
        };
        TilefoldError::new(kind, &error.to_string()).into()
    }
}

#[wasm_bindgen(raw_module = "../error.js")]
extern "C" {
    type TilefoldError;

    #[wasm_bindgen(constructor)]
    fn new(kind: &str, message: &str) -> TilefoldError;
}

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_name = String)]
    fn show(value: &JsValue) -> String;
}

pub fn wrong(name: &'static str, value: &JsValue, expected: &str) -> Error {
    let found = value.as_string().map_or_else(|| show(value), |text| format!("\"{text}\""));
    Error::invalid(name, found, expected)
}

pub fn flag(name: &'static str, value: &JsValue) -> Result<bool> {
    value.as_bool().ok_or_else(|| wrong(name, value, "true or false"))
}

pub fn number(name: &'static str, value: &JsValue) -> Result<f32> {
    value.as_f64().map(|number| number as f32).ok_or_else(|| wrong(name, value, "a number"))
}

pub fn count(name: &'static str, value: &JsValue) -> Result<u32> {
    let whole = value.as_f64().filter(|&number| f64::from(number as u32) == number);
    whole.map(|number| number as u32).ok_or_else(|| wrong(name, value, "a whole number from 0 to 2^32 - 1"))
}

pub fn size(name: &'static str, value: &JsValue) -> Result<usize> {
    count(name, value).map(|count| count as usize)
}

pub fn sizes(name: &'static str, value: &JsValue) -> Result<Vec<usize>> {
    let array = value.dyn_ref::<Array>().ok_or_else(|| wrong(name, value, "an array of whole numbers"))?;
    array.iter().map(|entry| size(name, &entry)).collect()
}

/// The choice that a string names.
pub fn choice<T: Copy>(name: &'static str, value: &JsValue, choices: &[(&str, T)]) -> Result<T> {
    let (text, names) = (value.as_string(), Vec::from_iter(choices.iter().map(|(name, _)| *name)));
    let found = choices.iter().find(|(name, _)| Some(*name) == text.as_deref());
    found.map(|(_, choice)| *choice).ok_or_else(|| wrong(name, value, &format!("one of {}", names.join(", "))))
}

pub fn dtype(value: &JsValue) -> Result<DType> {
    use DType::*;
    choice(
        "dtype",
        value,
        &[("f16", F16), ("bf16", Bf16), ("f32", F32), ("i32", I32), ("e4m3", E4m3), ("i8", I8), ("bool", Bool)],
    )
}

pub fn role(value: &JsValue) -> Result<Role> {
    choice("tensors", value, &Vec::from_iter(Role::ALL.iter().map(|&role| (role.name(), role))))
}

/// An object's values under the names that it may have. Those that are `undefined` or `null` count as left out.
pub fn fields<const N: usize>(name: &'static str, value: &JsValue, known: [&'static str; N]) -> Result<[Field; N]> {
    let object = value.dyn_ref::<Object>().ok_or_else(|| wrong(name, value, "an object"))?;
    Object::keys(object).iter().try_for_each(|key| choice(name, &key, &known.map(|key| (key, ()))))?;
    Ok(known.map(|name| Field { name, value: Reflect::get(object, &name.into()).unwrap_or_default() }))
}

/// One of an object's values.
pub struct Field {
    name: &'static str,
    value: JsValue,
}

impl Field {
    pub fn optional<T>(&self, read: impl Fn(&'static str, &JsValue) -> Result<T>) -> Result<Option<T>> {
        (!self.value.is_null_or_undefined()).then(|| self.required(read)).transpose()
    }

    pub fn or_default<T: Default>(&self, read: impl Fn(&'static str, &JsValue) -> Result<T>) -> Result<T> {
        self.optional(read).map(Option::unwrap_or_default)
    }

    pub fn required<T>(&self, read: impl Fn(&'static str, &JsValue) -> Result<T>) -> Result<T> {
        read(self.name, &self.value)
    }
}

pub fn contiguous(dtype: DType, shape: &JsValue) -> Result<Layout> {
    Ok(Layout::contiguous(dtype, &sizes("shape", shape)?))
}

/// `{ shape, strides?, offset? }`.
pub fn layout(dtype: DType, value: &JsValue) -> Result<Layout> {
    let [shape, strides, offset] = fields("layout", value, ["shape", "strides", "offset"])?;
    let plain = contiguous(dtype, &shape.value)?;
    let strides = strides.optional(sizes)?;
    Layout::strided(dtype, plain.shape(), strides.as_deref().unwrap_or(plain.strides()), offset.or_default(size)?)
}

pub fn object<'a>(entries: impl IntoIterator<Item = (&'a str, JsValue)>) -> JsValue {
    let object = Object::new();
    for (key, value) in entries {
        Reflect::set(&object, &key.into(), &value).expect("a new object takes any key");
    }
    object.into()
}

pub fn array(sizes: &[usize]) -> JsValue {
    Array::from_iter(sizes.iter().map(|&size| JsValue::from(size))).into()
}
