import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, models, pre_tokenizers

TEXTS = ["a cat sat on the mat", "the dog ran", "a bird sat on a dog", "the cat ran on"]
WORDS = ["[PAD]", "[UNK]", *sorted({word for text in TEXTS for word in text.split()})]


def tokenizer():
    words = Tokenizer(models.WordLevel({x: i for i, x in enumerate(WORDS)}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", model_max_length=32
    )


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, pad_token_id=0, eos_token_id=None, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def bert(kind):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return kind(
        transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes, **dropout)
    )


def trainer_for(model, folder):
    examples = [{"input_ids": x, "labels": x} for x in torch.randint(2, len(WORDS), (32, 16))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        adam_epsilon=1e-5,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    return transformers.Trainer(model, arguments, train_dataset=examples)


def learned(trainer):
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == 4
    return losses, trainer.model.state_dict()


def test_trainer(compare, tmp_path):
    def job(at_model, at_step):
        trainer = trainer_for(at_model(llama()), tmp_path)
        trainer.training_step = at_step(trainer.training_step)
        trainer.train()
        return learned(trainer)

    compare(job)


@pytest.mark.parametrize("compare", ["step"], indirect=True)
def test_trainers_whole_run(compare, tmp_path):
    def job(at_model, at_step):
        trainer = trainer_for(llama(), tmp_path)
        at_step(trainer.train)()
        return learned(trainer)

    compare(job)


def test_peft(compare, tmp_path):
    def job(at_model, at_step):
        model = peft.get_peft_model(llama(), peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
        trainer = trainer_for(at_model(model), tmp_path)
        trainer.training_step = at_step(trainer.training_step)
        trainer.train()
        return learned(trainer)

    compare(job)


def test_classification_pipeline(compare):
    def job(at_model, at_step):
        model = at_model(bert(transformers.BertForSequenceClassification).eval())
        pipe = at_step(transformers.pipeline("text-classification", model, tokenizer=tokenizer()))
        answers = [pipe(text, top_k=None) for text in (*TEXTS[::2], TEXTS[0])]
        return [{x["label"]: x["score"] for x in answer} for answer in answers]

    compare(job)


def test_generation_pipeline(compare):
    def job(at_model, at_step):
        model = at_model(llama().eval())
        pipe = at_step(transformers.pipeline("text-generation", model, tokenizer=tokenizer()))
        settings = {"max_new_tokens": 3, "do_sample": False, "return_tensors": True}
        return [pipe(text, **settings)[0]["generated_token_ids"] for text in TEXTS[::2]]

    compare(job)


def sentence_model(folder):
    bert(transformers.BertModel).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return SentenceTransformer(str(folder), device="cpu")


def test_sentence_embeddings(compare, tmp_path):
    def job(at_model, at_step):
        encode = at_step(at_model(sentence_model(tmp_path)).encode)
        return [encode(texts) for texts in (TEXTS, TEXTS[::-1], TEXTS)]

    compare(job)


def test_sentence_training(compare, tmp_path):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def job(at_model, at_step):
        model = at_model(sentence_model(tmp_path))
        criterion = at_step(MultipleNegativesRankingLoss(model))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            loss = criterion([model.preprocess(TEXTS), model.preprocess(TEXTS[::-1])], None)
            loss.backward()
            optimizer.step()
        return loss, model.state_dict()

    compare(job)
