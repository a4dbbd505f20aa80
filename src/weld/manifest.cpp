// Each struct is taken apart by a structured binding, so a new field does not compile until it is written here.
#include "weld/manifest.h"

#include <algorithm>
#include <cstring>

#include "plan/flat.h"
#include "weld_generated.h"

namespace spotweld::weld {
namespace {

using flatbuffers::Offset;

static_assert(sizeof(Section) == sizeof(stored::Section));

class ManifestWriter {
  template <class T>
  auto write(const std::vector<T>& list) {
    std::vector<decltype(write(list[0]))> written;
    written.reserve(list.size());
    for (const T& one : list) written.push_back(write(one));
    return out_.CreateVector(written);
  }

 public:
  explicit ManifestWriter(SectionList& sections) : sections_(sections) {}

  std::vector<std::byte> finish(const Contents& contents) {
    const auto& [producer, weights, state, entries, code, attachments, calls, version] = contents;
    // Braces keep this order, so the sections lie in it.
    const std::tuple fields{write(weights), write(state),       write(entries),
                            write(code),    write(attachments), write(calls)};
    std::vector<stored::Section> sections;
    for (const Section& section : sections_.sections()) sections.emplace_back(section.offset, section.bytes);
    const std::tuple first{write(producer), out_.CreateVectorOfStructs(sections)};
    const auto create = [&](auto... field) { return stored::CreateManifest(out_, field...); };
    stored::FinishManifestBuffer(out_, std::apply(create, std::tuple_cat(first, fields)));
    const Bytes bytes = std::as_bytes(std::span(out_.GetBufferPointer(), out_.GetSize()));
    return {bytes.begin(), bytes.end()};
  }

 private:
  Offset<flatbuffers::String> write(const std::string& text) { return out_.CreateString(text); }
  uint32_t write(Bytes bytes) { return sections_.add(bytes); }

  Offset<stored::Tensor> write(const SavedTensor& tensor) {
    const auto& [names, dtype, shape, strides, bytes, format] = tensor;
    return stored::CreateTensor(out_, write(names), write(std::string(traits_of(dtype).torch_name)),
                                out_.CreateVector(shape), out_.CreateVector(strides),
                                bytes.empty() ? std::nullopt : std::optional(write(bytes)), write(format));
  }

  Offset<stored::Argument> write(const Argument& argument) {
    const auto& [name, fixed, is_addressed, storage_offset, default_bits, excluded] = argument;
    return stored::CreateArgument(out_, write(name), fixed, is_addressed, storage_offset, default_bits,
                                  out_.CreateVector(excluded));
  }

  Offset<stored::Output> write(const Output& output) {
    const auto& [name, is_number] = output;
    return stored::CreateOutput(out_, write(name), is_number);
  }

  Offset<stored::Variant> write(const Variant& variant) {
    const auto& [tensors] = variant;
    return stored::CreateVariant(out_, out_.CreateVector(tensors));
  }

  Offset<stored::Entry> write(const Entry& entry) {
    const auto& [name, arguments, outputs, convention, variants] = entry;
    return stored::CreateEntry(out_, write(name), write(arguments), write(outputs), write(convention), write(variants));
  }

  Offset<stored::Code> write(const Code& code) {
    const auto& [target, features, plans] = code;
    return stored::CreateCode(out_, write(target), write(features), write(plans));
  }

  Offset<stored::Attachment> write(const Attachment& attachment) {
    const auto& [name, bytes] = attachment;
    return stored::CreateAttachment(out_, write(name), write(bytes));
  }

  Offset<stored::HostValue> write(const HostValue& value) {
    const auto& [operand, is_number, dtype, bits] = value;
    return stored::CreateHostValue(out_, operand, is_number, write(std::string(traits_of(dtype).torch_name)), bits);
  }

  Offset<stored::HostArgument> write(const HostArgument& argument) {
    const auto& [name, values, is_list, text] = argument;
    return stored::CreateHostArgument(out_, write(name), write(values), is_list, text ? write(*text) : 0);
  }

  Offset<stored::HostCall> write(const HostCall& call) {
    const auto& [function, arguments] = call;
    return stored::CreateHostCall(out_, write(function), write(arguments));
  }

  flatbuffers::FlatBufferBuilder out_;
  SectionList& sections_;
};

const stored::Manifest& root_of(Bytes manifest) {
  return flat::verified_root<stored::Manifest>(manifest, stored::ManifestIdentifier());
}

std::vector<Section> sections_of(const stored::Manifest& manifest) {
  std::vector<Section> sections(manifest.sections() != nullptr ? manifest.sections()->size() : 0);
  if (!sections.empty()) std::memcpy(sections.data(), manifest.sections()->Data(), sections.size() * sizeof(Section));
  return sections;
}

class ManifestReader {
  template <class Table>
  auto read(const flatbuffers::Vector<Offset<Table>>* list) {
    return flat::each(list, [this](const Table& table) { return this->read(table); });
  }

 public:
  ManifestReader(const stored::Manifest& manifest, Bytes data)
      : manifest_(manifest), sections_(sections_of(manifest)), located_(locate(sections_, data)) {
    const std::vector<Digest> checksums = checksums_of(located_);
    for (size_t k = 0; k < checksums.size(); ++k) is_damaged_.push_back(checksums[k] != sections_[k].checksum);
  }

  Contents read() {
    Contents contents{read(manifest_.producer()), read(manifest_.weights()), read(manifest_.state()),
                      read(manifest_.entries()),  read(manifest_.code()),    read(manifest_.attachments()),
                      read(manifest_.calls())};
    for (uint32_t k = 0; k < sections_.size(); ++k) section(k, "the section", std::to_string(k));
    return contents;
  }

 private:
  Bytes section(uint32_t position, const char* owner, const std::string& name) const {
    if (position >= located_.size()) fail(ErrorKind::Value, "{} '{}' is in a section that does not exist", owner, name);
    if (is_damaged_[position]) {
      fail(ErrorKind::Value, "it is corrupt or was altered after saving: the checksum of {} '{}' does not match", owner,
           name);
    }
    return located_[position];
  }

  static std::string read(const flatbuffers::String* text) { return flat::text(text); }
  static std::string read(const flatbuffers::String& text) { return text.str(); }

  SavedTensor read(const stored::Tensor& tensor) {
    std::vector<std::string> names = read(tensor.names());
    const std::string name = names.empty() ? "" : names[0];
    const std::optional<DType> dtype = parse_dtype(read(tensor.dtype()), &DTypeTraits::torch_name);
    if (!dtype) {
      fail(ErrorKind::Unsupported,
           "the tensor '{}' has the dtype '{}', which this version of Spotweld does not know. Upgrade Spotweld", name,
           read(tensor.dtype()));
    }
    return {std::move(names),
            *dtype,
            flat::copy(tensor.shape()),
            flat::copy(tensor.strides()),
            tensor.data() ? section(*tensor.data(), "the tensor", name) : Bytes(),
            read(tensor.format())};
  }

  static Argument read(const stored::Argument& argument) {
    return {read(argument.name()),     argument.fixed(),        argument.is_addressed(),
            argument.storage_offset(), argument.default_bits(), flat::copy(argument.excluded())};
  }

  static Output read(const stored::Output& output) { return {read(output.name()), output.is_number()}; }
  static Variant read(const stored::Variant& variant) { return {flat::copy(variant.tensors())}; }

  Entry read(const stored::Entry& entry) {
    return {read(entry.name()), read(entry.arguments()), read(entry.outputs()), read(entry.convention()),
            read(entry.variants())};
  }

  Code read(const stored::Code& stored) {
    Code code{read(stored.target()), read(stored.features())};
    for (const uint32_t plan : flat::items(stored.plans()))
      code.plans.push_back(section(plan, "the code for", code.target));
    return code;
  }

  Attachment read(const stored::Attachment& attachment) const {
    return {read(attachment.name()), section(attachment.data(), "the attachment", read(attachment.name()))};
  }

  static HostValue read(const stored::HostValue& value) {
    const std::optional<DType> dtype = parse_dtype(read(value.dtype()), &DTypeTraits::torch_name);
    if (dtype != DType::Bool && dtype != DType::I64 && dtype != DType::F64) {
      fail(ErrorKind::Value, "a function's argument has the dtype '{}'", read(value.dtype()));
    }
    return {value.operand(), value.is_number(), *dtype, value.bits()};
  }

  HostArgument read(const stored::HostArgument& argument) {
    return {read(argument.name()), read(argument.values()), argument.is_list(),
            argument.text() != nullptr ? std::optional(read(argument.text())) : std::nullopt};
  }

  HostCall read(const stored::HostCall& call) { return {read(call.function()), read(call.arguments())}; }

  const stored::Manifest& manifest_;
  std::vector<Section> sections_;
  std::vector<Bytes> located_;
  std::vector<bool> is_damaged_;
};

}  // namespace

std::vector<std::byte> write_manifest(const Contents& contents, SectionList& sections) {
  return ManifestWriter(sections).finish(contents);
}

void seal_manifest(std::span<std::byte> manifest, Bytes data) {
  const stored::Manifest& root = root_of(manifest);
  std::vector<Section> sections = sections_of(root);
  const std::vector<Digest> checksums = checksums_of(locate(sections, data));
  if (sections.empty()) return;
  for (size_t k = 0; k < sections.size(); ++k) sections[k].checksum = checksums[k];
  std::memcpy(const_cast<uint8_t*>(root.sections()->Data()), sections.data(), sections.size() * sizeof(Section));
}

Contents read_manifest(Bytes manifest, Bytes data) { return ManifestReader(root_of(manifest), data).read(); }

}  // namespace spotweld::weld
