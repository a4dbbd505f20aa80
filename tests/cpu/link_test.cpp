#include "cpu/link.h"

#include <elf.h>
#include <gmock/gmock.h>

#include <array>
#include <cstddef>
#include <cstring>

namespace spotweld::cpu {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// An object whose code refers once to the symbol "data", four bytes into its constants.
struct Object {
  enum Section : uint8_t { kNone, kText, kConstants, kSymbols, kNames, kRelocations, kSections };

  Elf64_Ehdr header{.e_shoff = offsetof(Object, sections), .e_shnum = kSections};
  std::array<uint8_t, 8> text{};
  std::array<uint8_t, 8> constants{1, 2, 3, 4, 5, 6, 7, 8};
  std::array<char, 8> names{"\0data"};
  std::array<Elf64_Sym, 2> symbols{
      {{.st_name = 1, .st_shndx = kConstants, .st_value = 4},
       {.st_info = ELF64_ST_INFO(STB_GLOBAL, STT_FUNC), .st_shndx = kText, .st_value = 1}}};
  Elf64_Rela relocation{.r_offset = 2, .r_info = R_X86_64_PC32, .r_addend = -4};
  std::array<Elf64_Shdr, kSections> sections{
      {{},
       {.sh_type = SHT_PROGBITS, .sh_flags = SHF_ALLOC, .sh_offset = offsetof(Object, text), .sh_size = 8},
       {.sh_type = SHT_PROGBITS,
        .sh_flags = SHF_ALLOC,
        .sh_offset = offsetof(Object, constants),
        .sh_size = 8,
        .sh_addralign = 32},
       {.sh_type = SHT_SYMTAB, .sh_offset = offsetof(Object, symbols), .sh_size = sizeof(symbols), .sh_link = kNames},
       {.sh_type = SHT_STRTAB, .sh_offset = offsetof(Object, names), .sh_size = 8},
       {.sh_type = SHT_RELA,
        .sh_offset = offsetof(Object, relocation),
        .sh_size = sizeof(relocation),
        .sh_info = kText}}};

  CodeImage linked() const { return link({reinterpret_cast<const char*>(this), sizeof(*this)}); }
};

TEST(Link, AlignsConstantsAndPointsCodeAtThem) {
  const CodeImage image = Object().linked();
  ASSERT_EQ(image.bytes.size(), 40);
  EXPECT_EQ(image.entry, 1);
  int32_t distance = 0;
  std::memcpy(&distance, &image.bytes[2], sizeof(distance));
  EXPECT_EQ(image.bytes.at(6 + distance), 5);
}

TEST(Link, NamesAnUndefinedSymbol) {
  Object object;
  object.symbols[0].st_shndx = SHN_UNDEF;
  EXPECT_THAT([&] { object.linked(); }, ThrowsMessage<Error>(HasSubstr("undefined symbol 'data'")));
}

TEST(Link, RefusesAnAbsoluteAddress) {
  Object object;
  object.relocation.r_info = R_X86_64_64;
  EXPECT_THAT([&] { object.linked(); }, ThrowsMessage<Error>(HasSubstr("where it is loaded")));
}

}  // namespace
}  // namespace spotweld::cpu
