// From a finished function to machine code: a short list of passes, then LLVM's instruction selection.
#include <llvm-c/Core.h>
#include <llvm-c/Target.h>
#include <llvm/Analysis/ScopedNoAliasAA.h>
#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/DiagnosticPrinter.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Pass.h>
#include <llvm/PassInfo.h>
#include <llvm/Support/ErrorHandling.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils.h>
#include <llvm/Transforms/Utils/Cloning.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "cpu/link.h"
#include "cpu/llvm/state.h"

namespace spotweld::cpu {
namespace {

// The instruction set is an attribute of each function, so one machine serves all of an architecture.
struct Architecture {
  const char* triple;
  const char* processor;
  const char* features;
  llvm::CodeModel::Model model;
};
constexpr Architecture kX86{"x86_64-unknown-linux-gnu", "x86-64", "", llvm::CodeModel::Small};
// The tiny model reaches constants by distance, and not by page, so an image may be loaded anywhere. Some
// systems, macOS among them, keep the register x18 for themselves.
constexpr Architecture kArm{"aarch64-unknown-linux-gnu", "generic", "+reserve-x18", llvm::CodeModel::Tiny};

// LLVM would end the process after either kind of error. It is linked privately, so these handlers affect no one else.
void raise_fatal_error(void* /*user_data*/, const char* reason, bool /*crash_diagnostics*/) {
  fail(ErrorKind::Internal, "LLVM failed on a kernel: {}", reason);
}

struct RaiseErrors : llvm::DiagnosticHandler {
  bool handleDiagnostics(const llvm::DiagnosticInfo& diagnostic) override {
    if (diagnostic.getSeverity() != llvm::DS_Error) return true;
    std::string message;
    llvm::raw_string_ostream stream(message);
    llvm::DiagnosticPrinterRawOStream printer(stream);
    diagnostic.print(printer);
    fail(ErrorKind::Internal, "LLVM rejected a kernel: {}", message);
  }
};

std::unique_ptr<llvm::TargetMachine> make_machine(const Architecture& architecture) {
  static std::once_flag registered;
  std::call_once(registered, [] {
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
    LLVMInitializeAArch64TargetInfo();
    LLVMInitializeAArch64Target();
    LLVMInitializeAArch64TargetMC();
    LLVMInitializeAArch64AsmPrinter();
    llvm::install_fatal_error_handler(raise_fatal_error);
  });
  std::string problem;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(architecture.triple, problem);
  ensure(target != nullptr, "LLVM has the back end");
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  return std::unique_ptr<llvm::TargetMachine>(
      target->createTargetMachine(architecture.triple, architecture.processor, architecture.features, options,
                                  llvm::Reloc::PIC_, architecture.model, llvm::CodeGenOptLevel::Default));
}

// LLVM's code generator, less the optional passes that find nothing in a kernel or would undo its selects. Most of
// their cost is in the analyses that they ask for. A name that a later LLVM lacks does no harm.
class LeanPasses : public llvm::legacy::PassManager {
 public:
  void add(llvm::Pass* pass) override {
    static constexpr auto kNeedless = std::to_array<std::string_view>({"mergeicmps",
                                                                       "expand-memcmp",
                                                                       "consthoist",
                                                                       "replace-with-veclib",
                                                                       "partially-inline-libcalls",
                                                                       "tlshoist",
                                                                       "interleaved-access",
                                                                       "x86-partial-reduction",
                                                                       "x86-domain-reassignment",
                                                                       "early-tailduplication",
                                                                       "stack-coloring",
                                                                       "early-ifcvt",
                                                                       "machine-combiner",
                                                                       "x86-cmov-conversion",
                                                                       "x86-cf-opt",
                                                                       "x86-avoid-SFB",
                                                                       "x86-lvi-load",
                                                                       "removeredundantdebugvalues",
                                                                       "postra-machine-sink",
                                                                       "shrink-wrap",
                                                                       "tailduplication",
                                                                       "post-RA-sched",
                                                                       "livedebugvalues",
                                                                       "stack-frame-layout"});
    const llvm::PassInfo* known = llvm::Pass::lookupPassInfo(pass->getPassID());
    if (known != nullptr && std::ranges::count(kNeedless, std::string_view(known->getPassArgument())) > 0) {
      delete pass;
    } else {
      PassManager::add(pass);
    }
  }
};

// Everything that compiles one module at a time. Setting it up costs more than compiling a small kernel.
class Pipeline {
 public:
  Pipeline(const Architecture& architecture, llvm::CodeGenFileType format)
      : triple_(architecture.triple), machine_(make_machine(architecture)) {
    optimizer_.add(llvm::createTargetTransformInfoWrapperPass(machine_->getTargetIRAnalysis()));
    optimizer_.add(llvm::createScopedNoAliasAAWrapperPass());
    optimizer_.add(llvm::createPromoteMemoryToRegisterPass());
    optimizer_.add(llvm::createEarlyCSEPass());
    optimizer_.add(llvm::createCFGSimplificationPass());
    optimizer_.add(llvm::createLICMPass());
    optimizer_.add(llvm::createEarlyCSEPass());
    optimizer_.add(llvm::createDeadCodeEliminationPass());
    ensure(!machine_->addPassesToEmitFile(emitter_, stream_, nullptr, format), "LLVM can emit code");
  }

  void optimize(llvm::Module& module) {
    LLVMSetTarget(llvm::wrap(&module), triple_);
    module.setDataLayout(machine_->createDataLayout());
    optimizer_.run(module);
  }

  std::vector<char> emit(llvm::Module& module) {
    output_.clear();
    emitter_.run(module);
    return {output_.begin(), output_.end()};
  }

 private:
  const char* triple_;
  std::unique_ptr<llvm::TargetMachine> machine_;
  llvm::SmallVector<char, 0> output_;
  llvm::raw_svector_ostream stream_{output_};
  llvm::legacy::PassManager optimizer_;
  LeanPasses emitter_;
};

// Pipelines that are not in use. They hold nothing that a later result depends on.
class IdlePipelines {
 public:
  // Never destroyed: LLVM's own statics may be gone by then, and another thread may still be compiling.
  static IdlePipelines& of_process() {
    static auto* const idle = new IdlePipelines;
    return *idle;
  }

  Pipeline* take(const Architecture& architecture) {
    if (const std::lock_guard lock(mutex_); !pipelines_[&architecture].empty())
      return pipelines_[&architecture].pop_back_val();
    return new Pipeline(architecture, llvm::CodeGenFileType::ObjectFile);
  }

  void give_back(const Architecture& architecture, Pipeline* pipeline) {
    const std::lock_guard lock(mutex_);
    pipelines_[&architecture].push_back(pipeline);
  }

 private:
  std::mutex mutex_;
  std::map<const Architecture*, llvm::SmallVector<Pipeline*>> pipelines_;
};

Function::Listing list(const llvm::Module& module, const Architecture& architecture) {
  Function::Listing listing;
  llvm::raw_string_ostream stream(listing.llvm_ir);
  module.print(stream, nullptr);
  const std::unique_ptr<llvm::Module> copy = llvm::CloneModule(module);
  Pipeline printer(architecture, llvm::CodeGenFileType::AssemblyFile);
  const std::vector<char> assembly = printer.emit(*copy);
  listing.assembly.assign(assembly.begin(), assembly.end());
  return listing;
}

}  // namespace

CodeImage Function::compile(Listing* listing) {
  ensure(!state_->fingerprint.empty() && !state_->compiled, "a function is finished, and then compiled once");
  state_->compiled = true;
  std::string problems;
  llvm::raw_string_ostream stream(problems);
  if (llvm::verifyModule(state_->module, &stream)) fail(ErrorKind::Internal, "a kernel is malformed: {}", problems);
  state_->context.setDiagnosticHandler(std::make_unique<RaiseErrors>());

  const Architecture& architecture = target().isa == Isa::Neon ? kArm : kX86;
  Pipeline* pipeline = IdlePipelines::of_process().take(architecture);
  std::vector<char> object;
  try {
    pipeline->optimize(state_->module);
    if (listing != nullptr) *listing = list(state_->module, architecture);
    object = pipeline->emit(state_->module);
  } catch (...) {
    // LLVM's passes were left halfway, unfit even to be destroyed, so the pipeline and the module are abandoned.
    const State* abandoned = state_.release();
    state_ = std::make_unique<State>(abandoned->target);
    throw;
  }
  IdlePipelines::of_process().give_back(architecture, pipeline);
  return link(object);
}

}  // namespace spotweld::cpu
